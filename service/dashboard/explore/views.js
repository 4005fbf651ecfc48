// The views that lead to a list: what it is for on one side, and the list on the other.

import { get } from "../core/api.js";
import { useRemote } from "../core/remote.js";
import { change, changed, settle } from "../core/router.js";
import { html, useEffect } from "../core/view.js";
import { Check, Field, SelectField, SettledInput } from "../parts/form.js";
import { Card, Facts, Loaded } from "../parts/layout.js";
import { loadItems, titleOf } from "./catalogue.js";
import { History } from "./history.js";
import { addToBasket, ItemName, toggleHidden } from "./items.js";
import { ListView } from "./lists.js";
import { ItemPicker, ItemSearch, UserSearch } from "./search.js";

const WINDOWS = { "24h": "24 hours", "7d": "7 days", "4w": "4 weeks", all: "All time" };

export function UserView({ scene }) {
  const { name, version, query } = scene;
  const isNew = query.has("new");
  const user = isNew ? null : query.get("user");
  const someone = useRemote(user || isNew ? null : [name, version], () =>
    get(["models", name, "users"], { limit: 1, version }),
  ).data?.users[0];
  useEffect(() => {
    if (someone) settle(changed({ user: someone.id }));
  }, [someone]);
  function whyFallback(unknown) {
    if (isNew) return "A new user has no history";
    return unknown.includes(user)
      ? `No user has the id ${user}`
      : `User ${user} has no event that the model can use`;
  }
  return html`
    <${ListView} scene=${scene} verb="recommend" subject=${isNew ? {} : user && { user }}
      title=${user ? `Recommended for user ${user}` : "Recommended"} waiting="Choose a user."
      whyFallback=${whyFallback}>
      <${Card} title="User">
        <${UserSearch} scene=${scene} onPick=${(id) => change({ user: id, new: null })} />
        <p>
          <${Check} checked=${isNew} onValue=${(isOn) => change({ new: isOn ? 1 : null })}>
            Show what a new user gets
          <//>
        </p>
        ${user && html`<${History} key=${user} scene=${scene} user=${user} />`}
      <//>
    <//>`;
}

export function SearchView({ scene }) {
  const text = scene.query.get("query");
  const user = scene.query.get("user");
  return html`
    <${ListView} scene=${scene} verb="search" subject=${text && { query: text, ...(user && { user }) }}
      title=${text ? `Results for “${text}”` : "Results"} waiting="Type a query, and press Enter.">
      <${Card} title="Search">
        <${Field} label="Query">${(attributes) => html`
          <${SettledInput} ...${attributes} maxlength="200" value=${text}
            onValue=${(query) => change({ query })} />`}
        <//>
        <${UserSearch} scene=${scene} onPick=${(id) => change({ user: id })} />
        <p class="row faint">
          Ordered for ${user ? `user ${user}` : "a new user"}.
          ${user && html`<button class="small quiet" onClick=${() => change({ user: null })}>Clear</button>`}
        </p>
      <//>
    <//>`;
}

export function SimilarView({ scene }) {
  const { name, version, query, catalogue } = scene;
  const id = query.get("item") ?? catalogue.sample[0]?.id;
  const remote = useRemote([name, version, id], () => loadItems(name, version, [id]));
  const [item] = remote.data?.values() ?? [];
  const otherFields = Object.entries(item?.fields ?? {}).filter(([key]) => key !== catalogue.title);
  const shown = () => html`
    <h3><${ItemName} scene=${scene} item=${item} /></h3>
    <${Facts} facts=${[["Id", item.id], ...otherFields]} />
    <div class="row">
      <button class="small" onClick=${() => addToBasket(scene, item)}>Add to basket</button>
      <button class="small" onClick=${() => toggleHidden(scene, item)}>
        ${item.hidden ? "Show again" : "Hide"}
      </button>
    </div>`;
  return html`
    <${ListView} scene=${scene} verb="similar" subject=${{ item: id }}
      title=${item ? `Similar to ${titleOf(item, catalogue)}` : "Similar items"}
      whyFallback=${(unknown) =>
        unknown.includes(id)
          ? `No item has the id ${id}`
          : "The model has learnt nothing about this item"}>
      <${Card} title="Item">
        <${ItemSearch} scene=${scene} label="Find an item"
          onPick=${(picked) => change({ item: picked })} />
        <${Loaded} remote=${remote}>${() => (item ? shown() : html`<p>No item has the id ${id}.</p>`)}<//>
      <//>
    <//>`;
}

export function BasketView({ scene }) {
  const { query, task } = scene;
  const basket = query.getAll("basket");
  const asHistory = query.has("visitor");
  const subject = asHistory ? { history: basket } : { items: basket };
  function whyFallback(unknown) {
    if (basket.every((id) => unknown.includes(id))) return "The model knows none of these items";
    if (!asHistory) return "No user has had these items together with others";
    return task === "retrieval"
      ? "The model has learnt nothing about these items"
      : "This model scores a user by id and features, and reads no history";
  }
  return html`
    <${ListView} scene=${scene} verb=${asHistory ? "recommend" : "together"}
      subject=${basket.length ? subject : null}
      title=${asHistory ? "Recommended for this visitor" : "Bought together with this basket"}
      waiting="Add an item to the basket." whyFallback=${whyFallback}>
      <${Card} title="Basket">
        <${ItemPicker} scene=${scene} label="In the basket" />
        <${Check} checked=${asHistory} onValue=${(isOn) => change({ visitor: isOn ? 1 : null })}>
          Use these as a new visitor's history
        <//>
      <//>
    <//>`;
}

export function TrendingView({ scene }) {
  const window = scene.query.get("window");
  const hint = scene.job.time
    ? "A period ends at the newest event that the model has."
    : "Its job has no time, so there are no periods.";
  const period = WINDOWS[window] ?? window;
  return html`
    <${ListView} scene=${scene} verb="popular" subject=${window ? { window } : {}}
      title=${window ? `Best sellers: ${period.toLowerCase()}` : "Trending"}>
      <${Card} title="Period">
        <${SelectField} label="Count the events of" at="window" blank="All time, with decay"
          options=${scene.job.time ? Object.entries(WINDOWS) : []} value=${window}
          onValue=${(value) => change({ window: value })}
          hint=${hint} />
      <//>
    <//>`;
}
