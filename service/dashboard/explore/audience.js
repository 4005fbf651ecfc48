// The users who are likeliest to want some items.

import { call, SLOW_SECONDS } from "../core/api.js";
import { useRemote } from "../core/remote.js";
import { change, changed } from "../core/router.js";
import { html } from "../core/view.js";
import { SelectField } from "../parts/form.js";
import { Card, Loaded, Notice, Table } from "../parts/layout.js";
import { RequestCode } from "../parts/request.js";
import { ItemPicker } from "./search.js";

const SIZES = ["20", "100", "500"];

export function AudienceView({ scene }) {
  const { name, version, revision, query } = scene;
  const items = query.getAll("basket");
  const k = Number(query.get("users") ?? SIZES[0]);
  const parts = ["models", name, "audience"];
  const request = { method: "audience", parts, query: { version }, body: { items, k } };
  const load = () => call("POST", parts, { ...request, seconds: SLOW_SECONDS });
  const remote = useRemote(items.length ? request : null, load, { stamp: revision });
  const row = ({ id, score }) => ({
    key: id,
    cells: [
      html`<a href=${changed({ user: id }, ["explore", name, "user"])}>${id}</a>`,
      score.toFixed(3),
    ],
  });
  return html`
    <div class="explore">
      <div class="subject">
        <${Card} title="Items">
          <${ItemPicker} scene=${scene} label="Chosen items" />
          <${SelectField} label="Users" options=${SIZES} value=${k}
            onValue=${(users) => change({ users })} />
        <//>
      </div>
      <div class="lists">
        <${Card} title="Users who may want them"
          about="The best match first. Only the order of the scores has a meaning.">
          ${
            items.length
              ? html`
              <${Loaded} remote=${remote}>${({ users, unknown }) => html`
                ${
                  unknown.length > 0 &&
                  html`
                  <${Notice} kind="warm">Unknown to the model, and ignored: ${unknown.join(", ")}<//>`
                }
                <${Table} head=${["User", "Score"]} rows=${users.map(row)} />
                ${users.length === 0 && html`<p>No user fits.</p>`}`}
              <//>
              <${RequestCode} request=${request} needsAdmin />`
              : html`<p class="faint">Add an item.</p>`
          }
        <//>
      </div>
    </div>`;
}
