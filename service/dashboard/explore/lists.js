// Asks for a list, and shows it with its reasons. A fallback says that it is one.

import { call, SLOW_SECONDS } from "../core/api.js";
import { useRemote } from "../core/remote.js";
import { html } from "../core/view.js";
import { FormError } from "../parts/form.js";
import { Badge, Card, Loaded, Notice } from "../parts/layout.js";
import { RequestCode } from "../parts/request.js";
import { detailsOf, loadItems, titleOf } from "./catalogue.js";
import { ItemActions, ItemName } from "./items.js";
import { asSelection } from "./rule_values.js";
import { Rules } from "./rules.js";

// By source: the words before the item that led to it, and the words when there is none.
const REASONS = {
  own: [null, "In their history"],
  linear: ["Goes with", "Goes with the history"],
  content: ["Described like", "Described like the history"],
  sequence: ["Follows on from", "Follows on from the history"],
  two_tower: ["Close to", "Suits this user"],
  ranking: ["Close to", "Scores high for this user"],
  segment: [null, "Popular with similar users"],
  popular: [null, "Popular"],
  similar: [null, "Similar"],
  together: ["Bought with", "Bought together"],
  follows: ["Often comes after", "Often comes next"],
  fresh: [null, "New"],
  taste: [null, "Of a kind that this user likes"],
  pin: [null, "Pinned"],
  explore: [null, "Exploration: little is known about it"],
  search: [null, "Matches the query"],
};

function useList(scene, verb, subject, version, fields) {
  const { name, rules, revision } = scene;
  const body = { ...subject, ...asSelection(rules, verb), fields, because: true };
  const request = { method: verb, parts: ["models", name, verb], query: { version }, body };
  async function load() {
    // Nobody is shown these lists, so they must not count in the online results.
    const options = {
      body: { ...body, preview: true },
      query: request.query,
      seconds: SLOW_SECONDS,
    };
    const reply = await call("POST", request.parts, options);
    const ids = reply.items.flatMap(({ id, because }) => [id, because?.item]);
    return { ...reply, byId: await loadItems(name, reply.version, ids) };
  }
  return { request, remote: useRemote(subject ? request : null, load, { stamp: revision }) };
}

// `subject` is the keys that say what the list is for, or null while the page is `waiting`.
// `whyFallback` is given the ids that the model lacks, and returns the cause of a fallback.
// The children are the cards that choose the subject.
export function ListView({ scene, verb, subject, title, waiting, whyFallback, children }) {
  const { version, against, catalogue } = scene;
  const fields = catalogue.title && [catalogue.title];
  const main = useList(scene, verb, subject, version, fields);
  const other = useList(scene, verb, against && subject, against);
  const lists = against && subject ? [main, other] : [main];
  return html`
    <div class="explore ${lists.length > 1 ? "paired" : ""}">
      <${FormError.Provider} value=${main.remote.error}>
        <div class="subject">${children}</div>
        <div class="rules"><${Rules} scene=${scene} verb=${verb} /></div>
      <//>
      <div class="lists">
        ${
          subject
            ? lists.map(
                (list, place) =>
                  html`<${List} key=${place} ...${{ scene, verb, title, whyFallback }} ...${list} />`,
              )
            : html`<${Card} title=${title}><p class="faint">${waiting}</p><//>`
        }
      </div>
    </div>`;
}

function List({ scene, verb, title, whyFallback, request, remote }) {
  const reply = remote.error ? null : remote.data;
  const isLive = reply?.version === scene.live;
  const badge =
    reply &&
    html`
    <${Badge} kind=${isLive ? "good" : ""}>version ${reply.version}${isLive && ", live"}<//>`;
  return html`
    <${Card} title=${reply?.fallback ? "Popular items, as a fallback" : title} actions=${badge}>
      <div class="list">
        <${Loaded} remote=${remote}>${({ items, fallback, unknown: ids, unmatched, byId }) => html`
          ${
            fallback &&
            html`
            <${Notice} kind="warm">${whyFallback(ids)}, so these are only the most popular items.<//>`
          }
          ${
            !fallback &&
            ids.length > 0 &&
            html`
            <${Notice} kind="warm">Unknown to the model, and ignored: ${ids.join(", ")}<//>`
          }
          ${Object.entries(unmatched).map(
            ([column, values]) => html`
            <${Notice} kind="warm">No item has this ${column}: ${values.join("; ")}<//>`,
          )}
          ${items.length === 0 && html`
            <p class="faint">No item ${verb === "search" ? "matches" : "passes the rules"}.</p>`}
          <ol class="items">
            ${items.map(
              (listed) => html`
              <${ListedItem} key=${listed.id} ...${{ scene, verb, listed, byId }} />`,
            )}
          </ol>`}
        <//>
      </div>
      <${RequestCode} request=${request} />
    <//>`;
}

function ListedItem({ scene, verb, listed, byId }) {
  const { id, score, because } = listed;
  const item = byId.get(id) ?? { id };
  const [before, alone] = REASONS[because?.source] ?? [null, because?.source];
  const cause = because?.item && (byId.get(because.item) ?? { id: because.item });
  const isObvious = because?.source === verb && !before;
  const reason =
    before && cause ? html`${before} <i>${titleOf(cause, scene.catalogue)}</i>` : alone;
  const details = [
    ...detailsOf(item, scene.catalogue),
    `id\u00a0${id}`,
    `score\u00a0${Number(score.toPrecision(3))}`,
  ];
  return html`
    <li>
      <div class="item">
        <${ItemName} scene=${scene} item=${item} />
        ${reason && !isObvious && html`<div class="reason">${reason}</div>`}
        <div class="faint details">${details.join(" · ")}</div>
      </div>
      <${ItemActions} scene=${scene} item=${item} />
    </li>`;
}
