// A user's fields and events.

import { get } from "../core/api.js";
import { counted, day } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { href } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { Facts, Loaded } from "../parts/layout.js";
import { RequestCode } from "../parts/request.js";
import { labelOf } from "../train/sections.js";
import { useItems } from "./catalogue.js";
import { ItemName } from "./items.js";

const FIRST_EVENTS = 8;
const MORE_EVENTS = 50;

// What the event was: its type, or the label of its row.
function outcome({ type, label }, job, task) {
  if (label != null && task === "regression") return `${labelOf(job)} ${label}`;
  if (label != null) {
    const { at_least: least } = job.label ?? Object.values(job.labels)[0];
    if (least == null) return `${labelOf(job)}: ${label ? "yes" : "no"}`;
    return `${labelOf(job)} ${label ? "at least" : "under"} ${least}`;
  }
  return /^[\d.]+$/.test(type) ? `${job.event?.column ?? labelOf(job) ?? "type"} ${type}` : type;
}

export function History({ scene, user }) {
  const { name, version, revision, job, task } = scene;
  const request = { method: "user", parts: ["models", name, "users", user], query: { version } };
  const remote = useRemote(request, () => get(request.parts, request.query), { stamp: revision });
  const [length, setLength] = useState(FIRST_EVENTS);
  const history = remote.data?.history.slice(-length).reverse() ?? [];
  const items = useItems(
    scene,
    history.map(({ item }) => item),
  ).data;
  if (remote.error?.status === 404) return html`<p class="faint">No user has the id ${user}.</p>`;
  // The job has read times without an offset in this zone, so they show as the files have them.
  const zone = job.time?.timezone ?? "UTC";
  const entry = (event) => html`
    <li>
      <${ItemName} scene=${scene} item=${items?.get(event.item) ?? { id: event.item }} />
      <span class="faint when">
        ${[outcome(event, job, task), event.time && day(event.time, zone)].filter(Boolean).join(" · ")}
      </span>
    </li>`;
  return html`
    <${Loaded} remote=${remote}>${({ history: all, fields }) => html`
      <${Facts} facts=${Object.entries(fields)} />
      <h3>History of user ${user} <span class="faint">${counted(all.length, "event")}</span></h3>
      <ul class="history" aria-label="History">${history.map(entry)}</ul>
      <div class="row">
        ${
          all.length > length &&
          html`
          <button class="small quiet"
            onClick=${() => setLength(length + MORE_EVENTS)}>Show earlier</button>`
        }
        <a class="button small quiet end" href=${href(["users"], { id: user })}>Erase this user…</a>
      </div>
      <${RequestCode} request=${request} />`}
    <//>`;
}
