// The form of filters and business rules. They change only the lists on this page.

import { get } from "../core/api.js";
import { useRemote, useSummaries } from "../core/remote.js";
import { change, href } from "../core/router.js";
import { html } from "../core/view.js";
import { useScenarios } from "../models/scenarios.js";
import { FieldRow, Select, SelectField, SettledInput } from "../parts/form.js";
import { Card } from "../parts/layout.js";
import { titleOf, useItems } from "./catalogue.js";
import { asSelection, changeRules, isFilledIn, TESTS } from "./rule_values.js";

const KINDS = {
  filter: ["Filter", { test: "in" }],
  boost: ["Boost", { test: "in", factor: "3" }],
  max_per: ["Cap", { value: "2" }],
};
const SUGGESTIONS = 500;
const LENGTHS = ["5", "10", "20", "50"];
const DIVERSITIES = [
  ["0.15", "A little"],
  ["0.3", "Some"],
  ["0.6", "A lot"],
];
const EXPLORED = [
  ["0.1", "1 place in 10"],
  ["0.2", "1 place in 5"],
  ["0.5", "Half of the places"],
];
const SEEN = [
  ["exclude", "Leave out"],
  ["keep", "Keep"],
];

// The other live models that score a user and an item. A damaged one is not offered.
function useRerankers(name, verb) {
  const others = useSummaries().filter((model) => model.live && model.name !== name);
  async function load() {
    const files = await Promise.allSettled(
      others.map((model) => get(["models", model.name, "versions", model.live, "job-file"])),
    );
    const canRerank = (job) => job?.user && job.item && job.task !== "retrieval";
    return others.filter((_, place) => canRerank(files[place].value)).map((model) => model.name);
  }
  const stamp = others.map((model) => [model.name, model.live]);
  return useRemote(verb === "recommend" ? name : null, load, { stamp }).data ?? [];
}

export function Rules({ scene, verb }) {
  const { name, rules, catalogue, query } = scene;
  const { columns, title } = catalogue;
  const bound = (key) => ({
    value: rules[key],
    onValue: (value) => changeRules(rules, { [key]: value }),
  });
  const firstColumn = columns.find((column) => column !== title) ?? title;
  const add = (key, row) =>
    changeRules(rules, { [key]: [...rules[key], { column: firstColumn, ...row }] });
  const others = useRerankers(name, verb);
  const scenarios = useScenarios(name).data ?? {};
  const named = Object.keys(scenarios).filter(
    (each) => each !== "default" && (scenarios[each].verb ?? verb) === verb,
  );
  const request = JSON.stringify(asSelection(rules, verb), null, 2);
  const clear =
    query.has("rules") &&
    html`
    <button class="small quiet" onClick=${() => change({ rules: null })}>Clear</button>`;
  return html`
    <${Card} title="Rules" actions=${clear} about="They change only the lists on this page.">
      ${
        scenarios.default &&
        html`
        <p class="hint">
          The scenario <a href=${href(["models", name, "scenarios"])}>default</a> applies too.
        </p>`
      }
      ${Object.keys(KINDS).map((kind) =>
        rules[kind].map(
          (row, place) => html`
        <${RuleRow} key="${kind}-${place}" scene=${scene} kind=${kind} place=${place} />`,
        ),
      )}
      ${
        columns.length > 0 &&
        html`
        <div class="row">
          ${Object.entries(KINDS).map(
            ([key, [text, row]]) => html`
            <button class="small"
              onClick=${() => add(key, row)}>Add a ${text.toLowerCase()}</button>`,
          )}
        </div>`
      }
      <${ItemChips} scene=${scene} />
      <div class="fields">
        <${SelectField} label="Items" at="k" blank="Default" options=${LENGTHS} ...${bound("k")} />
        <${SelectField} label="Diversity" at="diversity" blank="None" options=${DIVERSITIES}
          ...${bound("diversity")} />
        <${SelectField} label="Exploration" at="explore" blank="None" options=${EXPLORED}
          ...${bound("explore")} />
        <${SelectField} label="Maximize" at="maximize" blank="Relevance" options=${columns}
          ...${bound("maximize")} />
        ${
          (named.length > 0 || rules.scenario) &&
          html`
          <${SelectField} label="Scenario" at="scenario" blank="None" options=${named}
            ...${bound("scenario")} />`
        }
        ${
          ["recommend", "search"].includes(verb) &&
          html`
          <${SelectField} label="Items in the history" blank="Default" options=${SEEN}
            ...${bound("seen")} />`
        }
        ${
          others.length > 0 &&
          html`
          <${SelectField} label="Rerank with" at="rerank" blank="No model" options=${others}
            ...${bound("rerank")} />`
        }
      </div>
      ${
        query.has("rules") &&
        !rules.scenario &&
        html`
        <a class="button small" href=${href(["models", name, "scenarios"], { request })}>
          Save as a scenario…
        </a>`
      }
    <//>`;
}

// The server's suggestions are what a filter can match. For a column of lists, they are the members.
function useSuggestions({ name, version }, column) {
  const load = () => get(["models", name, "item-values"], { column, limit: SUGGESTIONS, version });
  const values = useRemote(column && [name, version, column], load).data?.values ?? [];
  return values.map(({ value }) => value);
}

function RuleRow({ scene, kind, place }) {
  const { rules, catalogue } = scene;
  const rows = rules[kind];
  const row = rows[place];
  const name = `${KINDS[kind][0]} ${place + 1}`;
  const suggestions = useSuggestions(scene, kind === "max_per" ? null : row.column);
  function set(key, value) {
    // A suggested value may hold the semicolon that otherwise separates several.
    const more = key === "value" &&
      value.includes(";") && { isOneValue: suggestions.includes(value) };
    changeRules(rules, { [kind]: rows.with(place, { ...row, [key]: value, ...more }) });
  }
  const bound = (key) => ({
    "aria-label": `${name}: ${key}`,
    value: row[key],
    onValue: (value) => set(key, value),
  });
  const remove = () => changeRules(rules, { [kind]: rows.toSpliced(place, 1) });
  const column = html`<${Select} options=${catalogue.columns} ...${bound("column")} />`;
  const choices = `${kind}-${place}-choices`;
  const condition = html`
    ${column}
    <${Select} options=${Object.entries(TESTS)} ...${bound("test")} />
    <${SettledInput} list=${choices} placeholder="a value; another" ...${bound("value")} />
    <datalist id=${choices}>
      ${suggestions.map((value) => html`<option value=${value} />`)}
    </datalist>`;
  const number = (key) =>
    html`<${SettledInput} type="number" min="0" step="any" ...${bound(key)} />`;
  const controls = {
    filter: () => html`Only where ${condition}`,
    boost: () => html`Lift by ${number("factor")} where ${condition}`,
    max_per: () => html`At most ${number("value")} for each ${column}`,
  };
  // The request has only the rows that are filled in, and its errors count by those.
  const sent = rows.slice(0, place).filter(isFilledIn).length;
  const at = kind === "max_per" ? kind : `${kind}[${sent}]`;
  return html`
    <div class="rule">
      <${FieldRow} at=${isFilledIn(row) ? at : null}
        hint=${!isFilledIn(row) && "It does not apply until it is filled in."}>${controls[kind]()}<//>
      <button class="small quiet" aria-label="Remove ${name.toLowerCase()}"
        onClick=${remove}>×</button>
    </div>`;
}

function ItemChips({ scene }) {
  const { rules, catalogue } = scene;
  const ids = [...rules.pin, ...rules.exclude];
  const items = useItems(scene, ids).data;
  const chips = (key, word) =>
    rules[key].map((id) => {
      const text = `${word}: ${titleOf(items?.get(id) ?? { id }, catalogue)}`;
      const remove = () => changeRules(rules, { [key]: rules[key].filter((each) => each !== id) });
      return html`
      <div class="rule" key=${text}>
        <span>${text}</span>
        <button class="small quiet" aria-label="Undo ${text}" onClick=${remove}>×</button>
      </div>`;
    });
  return html`
    ${chips("exclude", "Left out")} ${chips("pin", "Pinned")}
    ${
      rules.pin.length > 0 &&
      html`
      <p class="hint">A pin does not bring in an item that is hidden, filtered out or already seen.</p>`
    }`;
}
