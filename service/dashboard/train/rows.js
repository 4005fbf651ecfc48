// Which rows a job learns from: its log, its filters and its split.

import { html, useRef } from "../core/view.js";
import { Check, FieldRow, SelectField, TextField } from "../parts/form.js";
import { changedKeys } from "./sections.js";
import { sourceText } from "./sources.js";

const SPLITS = {
  time: "The newest rows",
  last: "Each user's last events",
  random: "Rows at random",
};

function conditionText(condition) {
  if (condition.any) return condition.any.map(conditionText).join(" or ");
  const listed = (values) =>
    [values]
      .flat()
      .map((value) => value ?? "blank")
      .join(", ");
  const tests = {
    in: "is one of",
    not_in: "is none of",
    at_least: "is at least",
    at_most: "is at most",
  };
  const given = Object.keys(tests).filter((key) => condition[key] != null);
  const clauses = given.map((key) => `${tests[key]} ${listed(condition[key])}`);
  if (condition.missing != null) {
    clauses.push(String(condition.missing) === "true" ? "is blank" : "is not blank");
  }
  return `${condition.column} ${clauses.join(" and ")}`;
}

export function RowFields({ job, decisions, hasGoal, set, why }) {
  const { data } = job;
  const setData = (changes) => set({ data: changedKeys(data, changes) });
  const drafted = (key) => decisions.filter((each) => each.section === "data" && each.key === key);
  const filters = data.filter ?? [];
  // By their words, so that a filter which was switched off keeps its place.
  const offered = useRef(new Map()).current;
  drafted("filter").forEach(({ value, why: hint }) =>
    offered.set(conditionText(value), { value, hint }),
  );
  filters.forEach(
    (value) => offered.has(conditionText(value)) || offered.set(conditionText(value), { value }),
  );
  const filterRow = ([text, { value, hint }]) => {
    const place = filters.map(conditionText).indexOf(text);
    const toggle = (isOn) =>
      setData({ filter: isOn ? [...filters, value] : filters.toSpliced(place, 1) });
    return html`
      <${FieldRow} key=${text} at="data.filter[${place}]" hint=${hint}>
        <${Check} checked=${place >= 0} onValue=${toggle}>Only rows where ${text}<//>
      <//>`;
  };
  const log = data.train ?? [];
  const morePaths = log.length > 1 && ` and ${log.length - 1} more`;
  const events = data.events && ", and the recorded events";
  const isTyped = !hasGoal && log.length === 1 && !log[0].sql;
  return html`
    ${
      !isTyped &&
      log.length > 0 &&
      html`
      <${FieldRow} at="data.train">
        <span>
          It reads <b>${sourceText(log[0])}</b>${morePaths}${events}.
        </span>
      <//>`
    }
    ${[...offered].map(filterRow)}
    <div class="fields">
      ${
        isTyped &&
        html`
        <${TextField} label="The log" at="data.train" value=${data.train[0]}
          onValue=${(path) => setData({ train: [path] })}
          hint="A file, folder or pattern on the server." />`
      }
      <${SelectField} label="Validation rows" at="data.split" blank="Chosen to suit the data"
        options=${Object.entries(SPLITS)} value=${data.split?.by} hint=${why("split", "data")}
        onValue=${(by) => setData({ split: changedKeys(data.split, { by }) })} />
      <${TextField} label="Unreadable rows to allow" at="data.max_bad_rows" type="number" min="0"
        value=${data.max_bad_rows} placeholder="0" hint=${why("max_bad_rows", "data")}
        onValue=${(most) => setData({ max_bad_rows: most || null })} />
    </div>`;
}
