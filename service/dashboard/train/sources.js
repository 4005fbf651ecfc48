// The data that a job is drafted from. A source is a path, or a query as {sql, connection}.

import { objectIn } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { FileChooser } from "../parts/files.js";
import { Form, TextField } from "../parts/form.js";
import { Badge } from "../parts/layout.js";

// A source as the address holds it. This text also tells sources apart.
export const sourceKey = (source) =>
  source.sql ? JSON.stringify({ sql: source.sql, connection: source.connection }) : source;

export const sourceText = (source) => source.sql ?? source;

function parseSource(key) {
  try {
    return key.startsWith('{"sql"') ? JSON.parse(key) : key;
  } catch {
    return key;
  }
}

// The body of `POST /v1/samples`. What the address does not say comes from `job`, if there is one.
// In the address, `headers` has for a path true, false, or the names of its columns.
export function readSources(query, job) {
  const tables = job
    ? [{ ...job.data, path: job.data.train ?? [] }, ...(job.data.joins ?? [])]
    : [];
  const ofJob = tables.flatMap(({ path, columns }) => path.map((each) => [each, columns]));
  const path =
    query.has("path") || query.has("empty")
      ? query.getAll("path").map(parseSource)
      : ofJob.map(([each]) => each);
  const given = { ...Object.fromEntries(ofJob), ...objectIn(query, "headers") };
  const where = (isWanted) =>
    Object.fromEntries(
      Object.entries(given).filter(([each, value]) => path.includes(each) && isWanted(value)),
    );
  return {
    path,
    has_header: where((value) => typeof value === "boolean"),
    columns: where(Array.isArray),
  };
}

// `onChoose` gets the keys of the sources, and whether the user has said which is the log.
export function SourcePicker({ sources, tables, onChoose }) {
  const chosen = sources.map(sourceKey);
  const add = (keys) => onChoose([...new Set([...chosen, ...keys])]);
  const remove = (key) => onChoose(chosen.filter((each) => each !== key));
  const row = (source, place) => {
    const key = sourceKey(source);
    // Files with the same columns are read as one table.
    const table = tables?.find(({ paths }) => paths.map(sourceKey).includes(key));
    const isLog = table ? table === tables[0] : place === 0;
    const putFirst = () => onChoose([...new Set([...table.paths.map(sourceKey), ...chosen])], true);
    return html`
      <li class="row" key=${key}>
        ${
          (table || isLog) &&
          html`
          <${Badge} kind=${isLog ? "accent" : ""}>${isLog ? "log" : "side table"}<//>`
        }
        <b>${sourceText(source)}</b>
        ${
          table &&
          !isLog &&
          html`
          <button class="small quiet" onClick=${putFirst}>Make it the log</button>`
        }
        <button class="small quiet" onClick=${() => remove(key)}>Remove</button>
      </li>`;
  };
  return html`
    <${FileChooser} ...${{ chosen, add, remove }}><${TypedPath} add=${add} /><//>
    <${TypedQuery} add=${add} />
    <ul class="chosen" aria-label="Chosen data">${sources.map(row)}</ul>`;
}

function TypedPath({ add }) {
  const [path, setPath] = useState("");
  const submit = (event) => {
    event.preventDefault();
    add([path]);
    setPath("");
  };
  return html`
    <form class="row unwrapped" onSubmit=${submit}>
      <input aria-label="Path" placeholder="Or type logs/*.csv, or s3://…" required
        value=${path} onInput=${(event) => setPath(event.target.value)} />
      <button>Add</button>
    </form>`;
}

function TypedQuery({ add }) {
  const [sql, setSql] = useState("");
  const [connection, setConnection] = useState("");
  const submit = () => {
    add([sourceKey({ sql, connection })]);
    setSql("");
  };
  return html`
    <details>
      <summary>Read from a database</summary>
      <${Form} onSubmit=${submit} buttons=${html`<button>Add the query</button>`}>
        <${TextField} label="Connection" required pattern="[A-Za-z0-9_\\-]+" value=${connection}
          onValue=${setConnection}
          hint="A name, not a URL. For \`shop\`, the server reads \`SHARDREC_CONNECTION_SHOP\`." />
        <${TextField} label="Query" required placeholder="SELECT * FROM order_lines" value=${sql}
          onValue=${setSql} />
      <//>
    </details>`;
}
