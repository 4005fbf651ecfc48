// Finds an item or a user while one types. It is an ARIA combobox.

import { get } from "../core/api.js";
import { useRemote } from "../core/remote.js";
import { change } from "../core/router.js";
import { html, useEffect, useState } from "../core/view.js";
import { detailsOf, titleOf, useItems } from "./catalogue.js";
import { ItemName } from "./items.js";

const MATCHES = 8;
const PAUSE_MILLISECONDS = 150;

// Only an item that was found can be picked, so a title is never sent as if it were an id.
export function ItemSearch({ scene, label, onPick }) {
  const { name, version, catalogue } = scene;
  const find = async (q) => {
    const { items } = await get(["models", name, "items"], { q, limit: MATCHES, version });
    return items.map((item) => ({
      id: item.id,
      text: titleOf(item, catalogue),
      detail: [item.hidden && "hidden", ...detailsOf(item, catalogue).slice(0, 1), `id ${item.id}`],
    }));
  };
  return html`
    <${Search} label=${label} placeholder="A title or an id" source=${[name, version]} find=${find}
      onPick=${onPick} />`;
}

// Several items, which the address keeps as the basket.
export function ItemPicker({ scene, label }) {
  const basket = scene.query.getAll("basket");
  const items = useItems(scene, basket).data;
  const without = (id) => basket.filter((each) => each !== id);
  const entry = (id) => html`
    <li key=${id}>
      <${ItemName} scene=${scene} item=${items?.get(id) ?? { id }} />
      <button class="small quiet" onClick=${() => change({ basket: without(id) })}>Remove</button>
    </li>`;
  return html`
    <${ItemSearch} scene=${scene} label="Add an item"
      onPick=${(id) => change({ basket: [...without(id), id] })} />
    <ul class="history" aria-label=${label}>${basket.map(entry)}</ul>`;
}

// The same holds for users: a name that matches nobody is never sent as if it were an id.
export function UserSearch({ scene, onPick }) {
  const { name, version } = scene;
  const find = async (q) => {
    const { users } = await get(["models", name, "users"], { q, limit: MATCHES, version });
    const hasText = (value) => value.toLowerCase().includes(q.toLowerCase());
    return users.map(({ id, fields }) => ({
      id,
      text: id,
      detail: Object.values(fields)
        .sort((one, other) => hasText(other) - hasText(one))
        .slice(0, 3),
    }));
  };
  return html`
    <${Search} label="Find a user" placeholder="An id, a name or another field" source=${[name, version]}
      find=${find} onPick=${onPick} />`;
}

function Search({ label, placeholder, source, find, onPick }) {
  const [typed, setTyped] = useState("");
  const [asked, setAsked] = useState("");
  const [isOpen, setOpen] = useState(false);
  const [active, setActive] = useState(0);
  const [wantsPick, setWantsPick] = useState(false); // Enter may come before the matches do
  const text = typed.trim();
  useEffect(() => {
    const timer = setTimeout(() => setAsked(text), PAUSE_MILLISECONDS);
    return () => clearTimeout(timer);
  }, [text]);
  const { data, error } = useRemote(isOpen ? [source, asked] : null, () => find(asked));
  const matches = asked === text ? data : undefined;

  function pick({ id }) {
    setOpen(false);
    setTyped("");
    onPick(id);
  }
  useEffect(() => {
    if (!(wantsPick && matches)) return;
    setWantsPick(false);
    if (matches[active]) pick(matches[active]);
  }, [wantsPick, matches]);

  function press(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") setOpen(false);
    if (event.key === "Enter" && isOpen && !event.isComposing) setWantsPick(true);
    if (!step) return;
    event.preventDefault();
    setOpen(true);
    if (matches?.length) setActive((active + step + matches.length) % matches.length);
  }
  function type(event) {
    setTyped(event.target.value);
    setActive(0);
    setWantsPick(false);
    setOpen(true);
  }

  const option = (match, place) => html`
    <li id="match-${place}" role="option" aria-selected=${place === active}
      onClick=${() => pick(match)}>
      ${match.text} <span class="faint">${match.detail.filter(Boolean).join(" · ")}</span>
    </li>`;
  const status = error?.message ?? (matches ? `Nothing matches “${text}”.` : "Searching…");
  return html`
    <div class="search">
      <input type="search" role="combobox" aria-label=${label}
        placeholder="${label}: ${placeholder.toLowerCase()}"
        maxlength="200" autocomplete="off" aria-expanded=${isOpen} aria-controls="matches"
        aria-activedescendant=${isOpen && matches?.length ? `match-${active}` : null}
        value=${typed} onInput=${type} onKeyDown=${press} onClick=${() => setOpen(true)}
        onFocus=${() => setOpen(true)} onBlur=${() => setOpen(false)} />
      ${
        isOpen &&
        html`
        <div class="matches" onMouseDown=${(event) => event.preventDefault()}>
          <ul id="matches" role="listbox" aria-label="Matches">${matches?.map(option)}</ul>
          ${!matches?.length && html`<p class="faint" role="status">${status}</p>`}
        </div>`
      }
    </div>`;
}
