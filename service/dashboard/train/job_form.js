// The keys of a job file that most jobs need, each with the drafter's reason. YAML has the rest.

import { PROMOTE } from "../core/terms.js";
import { html, useRef } from "../core/view.js";
import { Check, FieldRow, SelectField, TextField } from "../parts/form.js";
import { Prose } from "../parts/layout.js";
import { EventWeights } from "./event_weights.js";
import { Features } from "./features.js";
import { columnsOfJob, JoinFields } from "./joins.js";
import { isSame } from "./merge.js";
import { RowFields } from "./rows.js";
import { changedKeys, columnOf, labelOf } from "./sections.js";

const RETRIEVAL_MODELS = {
  auto: "A blend of all sources",
  linear: "Item-to-item: quick, reads no features",
  sequence: "Sequence network",
  two_tower: "Two-tower network",
};
const RANKING_MODELS = { dcn: "Deep and cross network", dlrm: "DLRM", deepfm: "DeepFM" };

// `draft` is undefined where there is none. Without `hasGoal`, the user and the item are asked here.
export function JobForm({ job, draft, tables, hasGoal, onJob }) {
  const { remarks = [], decisions = [] } = draft ?? {};
  // The drafter's reason holds only for the value that it chose.
  function why(key, section = null) {
    const valueIn = (each) => columnOf((section ? each?.[section] : each)?.[key]);
    if (!isSame(valueIn(job), valueIn(draft?.job))) return undefined;
    return decisions.find((each) => each.key === key && each.section === section)?.why;
  }
  const columns = columnsOfJob(job, tables);
  const set = (changes) => onJob(changedKeys(job, changes));
  const form = { job, draft, tables, columns, decisions, hasGoal, set, why };
  return html`
    ${remarks.map((text) => html`<p class="faint"><${Prose} text=${text} /></p>`)}
    <${ModelFields} ...${form} />
    <h3>What the columns mean</h3>
    <${RoleFields} ...${form} />
    ${job.event && html`<${EventWeights} ...${form} />`}
    <${JoinFields} ...${form} />
    <h3>Which rows count</h3>
    <${RowFields} ...${form} />
    <h3>Features</h3>
    <${Features} ...${form} />`;
}

function ModelFields({ job, draft, set }) {
  const types = job.task === "retrieval" ? RETRIEVAL_MODELS : RANKING_MODELS;
  const setAside = useRef(null);
  function setType(type) {
    const changes = { model: changedKeys(job.model, { type }) };
    if (type === "linear") {
      setAside.current = job.features;
      changes.features = null;
    } else if (job.model?.type === "linear") {
      changes.features = job.features ?? setAside.current ?? draft?.job.features;
    }
    set(changes);
  }
  return html`
    <div class="fields">
      <${TextField} label="Name" at="name" value=${job.name} onValue=${(name) => set({ name })}
        hint="Your application calls the model by it." />
      <${SelectField} label="Model" at="model" options=${Object.entries(types)}
        value=${job.model?.type ?? Object.keys(types)[0]} onValue=${setType} />
      <${SelectField} label="The new version" at="promote" options=${Object.entries(PROMOTE)}
        value=${job.promote ?? "auto"} onValue=${(promote) => set({ promote })} />
    </div>`;
}

function RoleFields({ job, columns, decisions, hasGoal, set, why }) {
  // A column that takes a role has no place among the features of a recommender.
  const asRole = (key, column, more) => {
    const isFreed = job.task === "retrieval" && column;
    const features = isFreed ? changedKeys(job.features, { [column]: null }) : job.features;
    set({ [key]: column, features, ...more });
  };
  // An order may stand in for the user, and be the basket too. No other role can be shared.
  const ids = { user: job.user, item: job.item, label: labelOf(job) };
  const freeFor = (key) =>
    key === "basket" || Object.hasOwn(ids, key)
      ? columns
      : columns.filter((column) => !Object.values(ids).includes(column));
  const role = (key, label, hint, more) => html`
    <${SelectField} key=${key} label=${label} at=${key} hint=${why(key) ?? hint} blank="None"
      options=${freeFor(key)} value=${columnOf(job[key])}
      onValue=${(column) => asRole(key, column, more)} />`;
  const setEvent = (column) => {
    const drafted = decisions.find(({ key, value }) => key === "event" && value.column === column);
    asRole("event", column, { event: column && (drafted?.value ?? { column, weights: {} }) });
  };
  const hasIds = job.user && job.item;
  return html`
    <div class="fields">
      ${!hasGoal && [role("user", "User"), role("item", "Item")]}
      ${job.label && html`<${LabelFields} job=${job} set=${set} why=${why} />`}
      ${
        job.labels &&
        html`
        <${TextField} label="Predict" at="labels" readonly
          value=${Object.keys(job.labels).join(", ")}
          hint="Several labels are changed in YAML." />`
      }
      ${role("time", "Time", "With it, the model learns what comes next.", { order: null })}
      ${job.order && role("order", "Order", "Puts each user's rows in order.")}
      ${hasIds && role("basket", "Basket", "An order's number, or a session's.")}
      ${
        job.task === "retrieval" &&
        html`
        <${SelectField} label="Type of event" at="event.column" blank="None"
          options=${freeFor("event")} value=${job.event?.column} onValue=${setEvent}
          hint="Such as view or purchase, or a rating." />`
      }
      ${role("weight", "Weight", "How much each row counts.")}
    </div>
    ${
      hasIds &&
      html`
      <${FieldRow} at="repeats" hint=${why("repeats")}>
        <${Check} checked=${job.repeats} onValue=${(isOn) => set({ repeats: isOn || null })}>
          People come back for the same items
        <//>
      <//>`
    }`;
}

function LabelFields({ job, set, why }) {
  const column = columnOf(job.label);
  const isNumber = job.task === "regression" || job.label.at_least != null;
  if (!isNumber) {
    const values = job.label.in ? ` is ${job.label.in.join(" or ")}` : "";
    return html`
      <${TextField} label="Predict" at=${["label", "task"]} readonly
        value="Whether ${column}${values}"
        hint=${job.label.in && why("label")} />`;
  }
  const setTask = (task) =>
    set({ task, label: task === "binary" ? { column, at_least: "" } : column });
  const tasks = [
    ["regression", `The value of ${column}`],
    ["binary", `Whether ${column} is high`],
  ];
  const isBinary = job.task === "binary";
  return html`
    <${SelectField} label="Predict" at=${isBinary ? "task" : ["task", "label"]} options=${tasks}
      value=${job.task} onValue=${setTask} />
    ${
      isBinary &&
      html`
      <${TextField} label="High is at least" at="label" required value=${job.label.at_least}
        onValue=${(least) => set({ label: { ...job.label, at_least: least } })} />`
    }`;
}
