// What to learn, and from which columns. Changing one of them drafts the job again.

import { change } from "../core/router.js";
import { html } from "../core/view.js";
import { Check, Form, SelectField } from "../parts/form.js";
import { labelOf } from "./sections.js";

const GOALS = {
  recommend: ["Recommend", "what each user will want next"],
  predict: ["Predict", "one column, such as a click or a rating"],
};
export const LABEL_KEYS = ["task", "label", "labels"];

export function goalOf(job) {
  const label = labelOf(job);
  return { goal: label ? "predict" : "recommend", user: job.user, item: job.item, label };
}

// {goal, user, item, label}: from the address, or else from `job`. The server guesses the rest.
export function readGoal(query, job) {
  if (job && !query.has("goal")) return goalOf(job);
  const [goal, user, item, label] = ["goal", "user", "item", "label"].map(
    (name) => query.get(name) ?? undefined,
  );
  return { goal, user, item, label: goal === "predict" ? label : undefined };
}

export const isComplete = ({ goal, user, item, label }) =>
  goal === "predict" ? Boolean(label) : goal !== "recommend" || Boolean(user && item);

// It shows the roles of `job`, which is what will be trained. Until there is one, it shows `asked`.
// `onChoose` gets the keys of the job that the next draft is to replace.
export function Goal({ job, asked, error, columns, onChoose }) {
  const shown = job ? goalOf(job) : asked;
  const kind = Object.hasOwn(GOALS, shown.goal) ? shown.goal : null;
  function choose(name, value) {
    onChoose(["user", "item"].includes(name) ? [name] : LABEL_KEYS);
    change({ ...shown, goal: kind ?? "recommend", [name]: value });
  }
  const noColumn = (name) => (job && !shown[name] ? "None" : "Guess");
  const role = (name, label, hint) => html`
    <${SelectField} key=${name} label=${label} at=${name} hint=${hint} options=${columns}
      blank=${kind === "predict" && name !== "label" ? noColumn(name) : "Choose a column"}
      value=${shown[name]} onValue=${(value) => choose(name, value)} />`;
  return html`
    <${Form} error=${error}>
      <div class="choices">
        ${Object.entries(GOALS).map(
          ([name, [verb, what]]) => html`
          <${Check} type="radio" name="goal" checked=${kind === name}
            onValue=${() => choose("goal", name)}><b>${verb}</b> ${what}<//>`,
        )}
      </div>
      <div class="fields">
        ${kind === "predict" && role("label", "Column to predict")}
        ${role("user", "User", "Who acted: a customer or a session.")}
        ${role("item", "Item", "What they bought, viewed or rated.")}
      </div>
    <//>`;
}
