// Two versions side by side.

import { call, SLOW_SECONDS } from "../core/api.js";
import { count, figure, moment, signed, size } from "../core/format.js";
import { change, go, href } from "../core/router.js";
import { MAIN_METRICS, metricName, PARTS } from "../core/terms.js";
import { html, useState } from "../core/view.js";
import { measured } from "../parts/charts.js";
import { Form, SelectField, TextField, useAction, versionOptions } from "../parts/form.js";
import { Card, Empty, Table } from "../parts/layout.js";
import { leadText, partsOf, servedBytes, standardError } from "./scores.js";
import { LiveOrPromote, trainedHow, useJobFile } from "./version.js";

export function Comparison({ model, query }) {
  const { name, versions } = model;
  if (versions.length < 2) {
    const again = href(["train"], { model: name, version: versions[0]?.version });
    return html`
      <${Card}>
        <${Empty} title="There is no second version to compare">
          <a class="button" href=${again}>Train another</a>
        <//>
      <//>`;
  }
  const find = (number) => versions.find(({ version }) => String(version) === String(number));
  const first = find(query.get("a")) ?? find(model.live) ?? versions.at(-2);
  const second = find(query.get("b")) ?? versions.findLast((result) => result !== first);
  const pair = [first, second];
  const [a, b] = pair.map(({ version }) => version);
  const options = versionOptions(versions.map(({ version }) => version));
  const lists = href(["explore", name], { version: a, against: b });
  return html`
    <div class="toolbar">
      <${SelectField} label="Compare" options=${options} value=${a}
        onValue=${(value) => change({ a: value, b })} />
      <${SelectField} label="With" options=${options} value=${b}
        onValue=${(value) => change({ a, b: value })} />
      ${first.user && first.item && html`<a class="button" href=${lists}>Compare their lists</a>`}
    </div>
    <${Card} title="Side by side"
      about="Each was measured on its own job's rows, which alone can make a difference.">
      <div class="side-by-side">
        <${Table} head=${["", `Version ${a}`, `Version ${b}`]} rows=${figureRows(model, pair)} />
      </div>
    <//>
    <div class="grid">
      <${Differences} name=${name} a=${a} b=${b} />
      <${Evaluate} name=${name} versions=${[a, b]} />
    </div>`;
}

function figureRows(model, pair) {
  const row = (name, cell) => ({ key: name, cells: [name, ...pair.map(cell)] });
  const metricRow = (part, metric) =>
    row(`${PARTS[part]} ${metricName(metric)}`, (result, place) => {
      const [firstValue, value] = [pair[0], result].map(
        (each) => each.metrics.served[part]?.[metric],
      );
      if (value == null) return figure(value);
      const isMain = metric === MAIN_METRICS[result.task];
      const { text } = measured(
        value,
        isMain ? standardError(result, "served", part) : null,
        figure,
      );
      const hasDifference = place === 1 && firstValue != null;
      return html`${text} ${hasDifference && html`<span class="chip">${signed(value - firstValue)}</span>`}`;
    });
  const metricRows = [...new Set(pair.flatMap(partsOf))].flatMap((part) => {
    const metrics = pair.flatMap((result) => Object.keys(result.metrics.served[part] ?? {}));
    return [...new Set(metrics)].map((metric) => metricRow(part, metric));
  });
  return [
    row("Traffic", ({ version }) => html`<${LiveOrPromote} model=${model} version=${version} />`),
    ...metricRows,
    row("Against the best baseline", (result) => leadText(result)),
    row("Size", (result) => size(servedBytes(result))),
    row("Training rows", (result) => count(result.rows.train)),
    row("Training", (result) => trainedHow(result.training)),
    row("Made", (result) => moment(result.created)),
  ];
}

// Pairs of a dotted key and its value as text.
function leaves(value, key) {
  const isSection = typeof value === "object" && value !== null && !Array.isArray(value);
  if (!isSection) return [[key, typeof value === "string" ? value : JSON.stringify(value)]];
  return Object.entries(value).flatMap(([name, each]) =>
    leaves(each, key ? `${key}.${name}` : name),
  );
}

const breakable = (key) => key.split(/(?=\.)/).map((part) => html`<wbr />${part}`);

function Differences({ name, a, b }) {
  const files = [useJobFile(name, a).data, useJobFile(name, b).data];
  if (!files.every(Boolean)) return null;
  const settings = files.map((file) => new Map(leaves(file)));
  const keys = [...new Set(settings.flatMap((each) => [...each.keys()]))];
  const rows = keys
    .filter((key) => settings[0].get(key) !== settings[1].get(key))
    .map((key) => ({
      key,
      cells: [breakable(key), ...settings.map((each) => each.get(key) ?? "–")],
    }));
  return html`
    <${Card} title="How their job files differ">
      ${
        rows.length
          ? html`
          <div class="side-by-side">
            <${Table} head=${["Key", `Version ${a}`, `Version ${b}`]} rows=${rows} />
          </div>`
          : html`<p class="faint">They are the same.</p>`
      }
    <//>`;
}

function Evaluate({ name, versions }) {
  const [path, setPath] = useState("");
  const [evaluate, { isBusy, error }] = useAction(async () => {
    const options = { body: { path, versions }, seconds: SLOW_SECONDS };
    const job = await call("POST", ["models", name, "evaluate"], options);
    go(href(["jobs", job.id]));
  });
  return html`
    <${Card} title="Measure both on later data"
      about="The fair test: the same rows for both, which neither has learnt from.">
      <${Form} onSubmit=${evaluate} error=${error}
        buttons=${html`<button disabled=${isBusy}>Evaluate</button>`}>
        <${TextField} label="File with later rows" at="path" required value=${path}
          onValue=${setPath}
          hint="A file, folder or pattern on the server. You can upload one under Train." />
      <//>
    <//>`;
}
