// Which columns are features, and of what type.

import { html, useRef } from "../core/view.js";
import { Check, FieldRow, Select } from "../parts/form.js";
import { changedKeys, columnOf } from "./sections.js";

const TYPES = {
  id: "A category or an id",
  ids: "A list of categories",
  number: "A number",
  time: "A time",
  text: "Text",
  vector: "A vector",
};

const asSection = (options) => (typeof options === "string" ? { type: options } : options);

export function Features({ job, columns, decisions, set }) {
  const features = job.features ?? {};
  // One that is switched off keeps its place and its options.
  const known = useRef(new Map()).current;
  const drafted = decisions.filter(({ section }) => section === "features");
  drafted.forEach(({ key, value }) => known.has(key) || known.set(key, value));
  Object.entries(features).forEach(([name, options]) => known.set(name, options));
  const roles = ["user", "item", "label", "time", "basket", "event", "order", "weight"]
    .map((key) => job[key])
    .concat(Object.values(job.labels ?? {}))
    .map(columnOf);
  const others = columns.filter((name) => !known.has(name) && !roles.includes(name));

  function row(name) {
    const options = asSection(known.get(name) ?? {});
    const isOn = Object.hasOwn(features, name);
    const setOptions = (value) => set({ features: changedKeys(features, { [name]: value }) });
    const setType = (type) => setOptions(changedKeys({ type }, { of: options.of }));
    return html`
      <${FieldRow} key=${name} at="features.${name}"
        hint=${drafted.find(({ key }) => key === name)?.why}>
        <${Check} checked=${isOn} disabled=${!known.has(name)}
          onValue=${(on) => setOptions(on ? options : null)}>${name}<//>
        <${Select} aria-label="Type of ${name}" options=${Object.entries(TYPES)}
          blank=${!known.has(name) && "Choose a type"} value=${known.has(name) ? (options.type ?? "id") : null}
          onValue=${setType} />
      <//>`;
  }

  // A drafted feature is not offered once its table is no longer joined, or it has another role.
  const isOffered = (name) =>
    Object.hasOwn(features, name) || (columns.includes(name) && !roles.includes(name));
  const names = [...known.keys()].filter(isOffered);
  if (job.model?.type === "linear") return html`<p class="faint">This model reads no features.</p>`;
  return html`
    ${names.length === 0 && html`<p class="faint">No column is used as a feature.</p>`}
    <div class="features">${names.map(row)}</div>
    ${
      others.length > 0 &&
      html`
      <details>
        <summary>Show the other columns</summary>
        <div class="features">${others.map(row)}</div>
      </details>`
    }`;
}
