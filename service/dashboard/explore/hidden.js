// The items that are hidden from every list.

import { get } from "../core/api.js";
import { count } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { change } from "../core/router.js";
import { html } from "../core/view.js";
import { SettledInput } from "../parts/form.js";
import { Card, Loaded } from "../parts/layout.js";
import { ItemName, toggleHidden } from "./items.js";

const LIMIT = 200;

export function HiddenView({ scene }) {
  const { name, version, query } = scene;
  const q = query.get("find");
  const asked = { hidden: true, q, limit: LIMIT, version };
  const remote = useRemote([name, asked], () => get(["models", name, "items"], asked), {
    every: 10,
  });
  const entry = (item) => html`
    <li key=${item.id}>
      <span><${ItemName} scene=${scene} item=${item} /> <span class="faint">id ${item.id}</span></span>
      <button class="small" onClick=${() => toggleHidden(scene, item)}>Show again</button>
    </li>`;
  const search = html`
    <${SettledInput} type="search" aria-label="Find a hidden item" placeholder="Find a hidden item"
      maxlength="200" value=${q} onValue=${(find) => change({ find })} />`;
  return html`
    <${Card} title="Hidden items" actions=${search} about="They are in no list, for any user or version.">
      <${Loaded} remote=${remote}>${({ items }) => html`
        <ul class="history" aria-label="Hidden">${items.map(entry)}</ul>
        ${items.length === 0 && html`
          <p class="faint">${q ? "No hidden item matches." : "No item is hidden."}</p>`}
        ${
          items.length === LIMIT &&
          html`
          <p class="faint">These are the ${count(LIMIT)} most popular. Search to find the others.</p>`
        }`}
      <//>
    <//>`;
}
