// The four views that lead to a list: what it is for on one side, and the list on the other.

import { get } from "../core/api.js";
import { counted, day } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { change, changed, settle } from "../core/router.js";
import { html, useEffect, useState } from "../core/view.js";
import { Check, SelectField } from "../parts/form.js";
import { Card, Facts, Loaded } from "../parts/layout.js";
import { RequestCode } from "../parts/request.js";
import { loadItems, titleOf, useItems } from "./catalogue.js";
import { addToBasket, ItemName, toggleHidden } from "./items.js";
import { ListView } from "./lists.js";
import { ItemSearch, UserSearch } from "./search.js";

const FIRST_EVENTS = 8;
const MORE_EVENTS = 50;
const WINDOWS = { "24h": "24 hours", "7d": "7 days", "4w": "4 weeks", all: "All time" };

export function UserView({ scene }) {
  const { name, version, query } = scene;
  const user = query.get("user");
  const someone = useRemote(user ? null : [name, version], () =>
    get(["models", name, "users"], { limit: 1, version }),
  ).data?.users[0];
  useEffect(() => {
    if (someone) settle(changed({ user: someone.id }));
  }, [someone]);
  return html`
    <${ListView} scene=${scene} verb="recommend" subject=${user && { user }}
      title=${user ? `Recommended for user ${user}` : "Recommended"} waiting="Choose a user."
      unknown="The model knows nothing of the user ${user}">
      <${Card} title="User">
        <${UserSearch} scene=${scene} onPick=${(id) => change({ user: id })} />
        ${user && html`<${History} key=${user} scene=${scene} user=${user} />`}
      <//>
    <//>`;
}

function History({ scene, user }) {
  const { name, version, revision } = scene;
  const request = { method: "user", parts: ["models", name, "users", user], query: { version } };
  const remote = useRemote(request, () => get(request.parts, request.query), { stamp: revision });
  const [length, setLength] = useState(FIRST_EVENTS);
  const history = remote.data?.history.slice(-length).reverse() ?? [];
  const items = useItems(
    scene,
    history.map(({ item }) => item),
  ).data;
  if (remote.error?.status === 404) return html`<p class="faint">User ${user} has no history.</p>`;
  const named = (type) =>
    /^[\d.]+$/.test(type) ? `${scene.job.event?.column ?? "type"} ${type}` : type;
  const entry = ({ item: id, time, type }) => html`
    <li>
      <${ItemName} scene=${scene} item=${items?.get(id) ?? { id }} />
      <span class="faint when">${[named(type), time && day(time)].filter(Boolean).join(" · ")}</span>
    </li>`;
  return html`
    <${Loaded} remote=${remote}>${({ history: all, fields }) => html`
      <${Facts} facts=${Object.entries(fields)} />
      <h3>History of user ${user} <span class="faint">${counted(all.length, "event")}</span></h3>
      <ul class="history" aria-label="History">${history.map(entry)}</ul>
      ${all.length > length && html`
        <button class="small quiet"
          onClick=${() => setLength(length + MORE_EVENTS)}>Show earlier</button>`}
      <${RequestCode} request=${request} />`}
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
      unknown="The model knows nothing of the item ${id}">
      <${Card} title="Item">
        <${ItemSearch} scene=${scene} label="Find an item"
          onPick=${(picked) => change({ item: picked })} />
        <${Loaded} remote=${remote}>${() => (item ? shown() : html`<p>No item has the id ${id}.</p>`)}<//>
      <//>
    <//>`;
}

export function BasketView({ scene }) {
  const { query } = scene;
  const basket = query.getAll("basket");
  const items = useItems(scene, basket).data;
  const asHistory = query.has("visitor");
  const subject = asHistory ? { history: basket } : { items: basket };
  const without = (id) => basket.filter((each) => each !== id);
  const entry = (id) => html`
    <li key=${id}>
      <${ItemName} scene=${scene} item=${items?.get(id) ?? { id }} />
      <button class="small quiet" onClick=${() => change({ basket: without(id) })}>Remove</button>
    </li>`;
  return html`
    <${ListView} scene=${scene} verb=${asHistory ? "recommend" : "together"}
      subject=${basket.length ? subject : null}
      title=${asHistory ? "Recommended for this visitor" : "Bought together with this basket"}
      waiting="Add an item to the basket." unknown="The model knows none of these items">
      <${Card} title="Basket">
        <${ItemSearch} scene=${scene} label="Add an item"
          onPick=${(id) => change({ basket: [...without(id), id] })} />
        <ul class="history" aria-label="In the basket">${basket.map(entry)}</ul>
        <${Check} checked=${asHistory} onValue=${(isOn) => change({ visitor: isOn ? 1 : null })}>
          Take these as what a new visitor has had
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
        <${SelectField} label="Count the events of" at="window" blank="All time, the newest most"
          options=${scene.job.time ? Object.entries(WINDOWS) : []} value=${window}
          onValue=${(value) => change({ window: value })}
          hint=${hint} />
      <//>
    <//>`;
}
