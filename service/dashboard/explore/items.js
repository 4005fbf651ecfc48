// An item's name, and what can be done with it.

import { call } from "../core/api.js";
import { change, changed } from "../core/router.js";
import { html, useRef } from "../core/view.js";
import { ask, say } from "../parts/ask.js";
import { Badge } from "../parts/layout.js";
import { titleOf } from "./catalogue.js";
import { changeRules } from "./rule_values.js";

// It leads to the item, and to those like it.
export function ItemName({ scene, item }) {
  const address = changed({ item: item.id }, ["explore", scene.name, "similar"]);
  return html`
    <span class="item-name">
      <a href=${address}>${titleOf(item, scene.catalogue)}</a>
      ${item.hidden && html` <${Badge} kind="warm">hidden<//>`}
    </span>`;
}

export function addToBasket({ query, catalogue }, item) {
  change({ basket: [...new Set([...query.getAll("basket"), item.id])] });
  say(`${titleOf(item, catalogue)} is in the basket.`);
}

export function toggleHidden({ name, catalogue }, item) {
  const title = titleOf(item, catalogue);
  const hidden = !item.hidden;
  const run = () =>
    call("PATCH", ["models", name, "items"], { body: { items: [{ id: item.id, hidden }] } });
  if (!hidden) {
    const text = `All users of ${name} can then be shown it.`;
    return ask({
      title: `Show ${title} again?`,
      text,
      button: "Show it",
      run,
      done: `${title} is back.`,
    });
  }
  return ask({
    title: `Hide ${title}?`,
    text:
      `Item ${item.id} leaves every list of ${name} at once, for all users. ` +
      "You can show it again under Hidden.",
    button: "Hide it",
    isRisky: true,
    run,
    done: `${title} is hidden.`,
  });
}

export function ItemActions({ scene, item }) {
  const { rules, catalogue } = scene;
  const menu = useRef();
  const close = () => menu.current?.removeAttribute("open");
  const added = (key) => () =>
    changeRules(rules, { [key]: [...new Set([...rules[key], item.id])] });
  const actions = {
    "Add to basket": () => addToBasket(scene, item),
    "Pin to the top": added("pin"),
    "Leave out of this list": added("exclude"),
    "Hide from all users": () => toggleHidden(scene, item),
  };
  const leave = ({ relatedTarget }) => menu.current?.contains(relatedTarget) || close();
  return html`
    <details class="menu" ref=${menu} onfocusout=${leave}
      onKeyDown=${({ key }) => key === "Escape" && close()}>
      <summary aria-label="Actions for ${titleOf(item, catalogue)}">⋯</summary>
      <div tabindex="-1" onClick=${close}>
        ${Object.entries(actions).map(([text, act]) => html`<button onClick=${act}>${text}</button>`)}
      </div>
    </details>`;
}
