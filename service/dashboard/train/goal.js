// What to learn, and the roles from which a draft follows. Changing one drafts the job again.

import { change } from "../core/router.js";
import { html, useRef } from "../core/view.js";
import { Check, Form, SelectField } from "../parts/form.js";
import { columnOf } from "./sections.js";

const GOALS = {
  recommend: ["Recommend", "what each user will want next"],
  predict: ["Predict", "one column, such as a click or a rating"],
};

// Without a goal in the address, the server guesses it and the roles.
export function readGoal(query) {
  const kind = query.get("goal");
  const named = ["user", "item", ...(kind === "predict" ? ["label"] : [])];
  const roles = Object.fromEntries(
    named.filter((role) => query.get(role)).map((role) => [role, query.get(role)]),
  );
  const needs = { recommend: roles.user && roles.item, predict: roles.label };
  return { kind, roles, isComplete: !Object.hasOwn(needs, kind) || Boolean(needs[kind]) };
}

export function Goal({ goal, draft, columns }) {
  // The last draft's guesses stay on show while the next is made.
  const guessed = useRef({});
  const job = draft.data?.job;
  if (job) {
    const { user, item, label } = job;
    guessed.current = { kind: label ? "predict" : "recommend", user, item, label: columnOf(label) };
  }
  const kind = goal.kind ?? guessed.current.kind;
  const roleOf = (role) => goal.roles[role] ?? guessed.current[role];
  const choose = (changes) => {
    const roles = { user: roleOf("user"), item: roleOf("item"), label: roleOf("label") };
    Object.assign(guessed.current, changes);
    change({ goal: kind ?? "recommend", ...roles, ...changes });
  };
  const role = (name, label, hint) => html`
    <${SelectField} key=${name} label=${label} at=${name} hint=${hint} options=${columns}
      blank=${kind === "predict" && name !== "label" ? "Guess" : "Choose a column"}
      value=${roleOf(name)} onValue=${(value) => choose({ [name]: value })} />`;
  return html`
    <${Form} error=${draft.error}>
      <div class="choices">
        ${Object.entries(GOALS).map(
          ([name, [verb, what]]) => html`
          <${Check} type="radio" name="goal" checked=${kind === name}
            onValue=${() => choose({ goal: name })}><b>${verb}</b> ${what}<//>`,
        )}
      </div>
      <div class="fields">
        ${kind === "predict" && role("label", "Column to predict")}
        ${role("user", "User", "Who it was: a customer or a session.")}
        ${role("item", "Item", "What they had: a product or a film.")}
      </div>
    <//>`;
}
