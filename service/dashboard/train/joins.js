// Which side tables are joined to the log, and on which columns.

import { html } from "../core/view.js";
import { Check, FieldRow, Select } from "../parts/form.js";
import { joinKey } from "./merge.js";
import { changedKeys } from "./sections.js";
import { sourceText } from "./sources.js";

const keysOf = ({ key }) => (typeof key === "string" ? [key, key] : Object.entries(key)[0]);
const asKey = (log, side) => (log === side ? log : { [log]: side });

function columnsOf(join, tables) {
  return (
    join.columns ??
    tables.find(({ paths }) => joinKey({ path: paths }) === joinKey(join))?.columns ??
    []
  );
}

// The columns that a job can name: those of its log, and of the tables that it joins.
export function columnsOfJob({ data }, tables) {
  const joined = (data.joins ?? []).flatMap((join) => columnsOf(join, tables));
  return [...new Set([...(data.columns ?? tables[0]?.columns ?? []), ...joined])];
}

export function JoinFields({ job, tables, columns, decisions, set }) {
  const joins = job.data.joins ?? [];
  const drafted = decisions.filter(({ section, key }) => section === "data" && key === "joins");
  const guessed = tables.slice(1).map(({ paths, columns: own, has_header: hasHeader }) => ({
    path: paths,
    key: own.find((name) => columns.includes(name)) ?? { [job.item ?? columns[0]]: own[0] },
    ...(!hasHeader && { columns: own }),
  }));
  // A draft writes a query's keys in place of `path`.
  const asJoin = ({ sql, connection, path, ...rest }) => ({
    ...rest,
    path: [path ?? { sql, connection }].flat(),
  });
  const offered = [...guessed, ...drafted.map(({ value }) => asJoin(value)), ...joins];

  function setJoins(changed) {
    const data = changedKeys(job.data, { joins: changed });
    const left = columnsOfJob({ data }, tables);
    const lost = columns.filter((name) => !left.includes(name)).map((name) => [name, null]);
    set({ data, features: job.features && changedKeys(job.features, Object.fromEntries(lost)) });
  }
  function row([identity, join]) {
    const place = joins.indexOf(join);
    const [logKey, sideKey] = keysOf(join);
    const name = join.path.map(sourceText).join(", ");
    const setKey = (log, side) => setJoins(joins.with(place, { ...join, key: asKey(log, side) }));
    const toggle = (isOn) => setJoins(isOn ? [...joins, join] : joins.toSpliced(place, 1));
    const reason = drafted.find(({ value }) => joinKey(asJoin(value)) === identity);
    const hint =
      reason && String(keysOf(reason.value)) === String(keysOf(join)) ? reason.why : null;
    return html`
      <${FieldRow} key=${identity} at="data.joins[${place}]" hint=${hint}>
        <${Check} checked=${place >= 0} onValue=${toggle}>Join ${name}<//>
        ${
          place >= 0 &&
          html`
          where its
          <${Select} aria-label="Key in ${name}" options=${columnsOf(join, tables)} value=${sideKey}
            onValue=${(side) => setKey(logKey, side)} />
          equals
          <${Select} aria-label="Log column for ${name}" value=${logKey}
            options=${columnsOfJob({ data: { ...job.data, joins: joins.slice(0, place) } }, tables)}
            onValue=${(log) => setKey(log, sideKey)} />`
        }
      <//>`;
  }
  const rows = [...new Map(offered.map((join) => [joinKey(join), join]))];
  return rows.length > 0 && html`<h3>Side tables</h3>${rows.map(row)}`;
}
