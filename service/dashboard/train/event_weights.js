// How much each type of event counts.

import { html } from "../core/view.js";
import { FieldRow, SettledInput, typedValues } from "../parts/form.js";
import { changedKeys } from "./sections.js";

export function EventWeights({ job, set, why }) {
  const { column, weights } = job.event;
  const types = Object.keys(weights).sort((one, other) => one - other || one.localeCompare(other));
  const setWeights = (changes) =>
    set({ event: { column, weights: changedKeys(weights, changes) } });
  function addTypes(text) {
    setWeights(Object.fromEntries(typedValues(text).map((type) => [type, weights[type] ?? 1])));
  }
  const hint = why("event") ?? "Each type needs a weight. With 0 the item is seen, and not liked.";
  return html`
    <p class="label">How much each ${column} counts</p>
    <${FieldRow} at="event.weights" hint=${hint}>
      ${types.map(
        (type) => html`
        <label class="weight" key=${type}>
          ${type}
          <input type="number" step="any" required value=${weights[type]}
            onInput=${(event) => setWeights({ [type]: event.target.value })} />
        </label>`,
      )}
      <label class="weight" key="more types">
        Add types
        <${SettledInput} placeholder="view; purchase" onValue=${addTypes}
          required=${!types.length} />
      </label>
    <//>`;
}
