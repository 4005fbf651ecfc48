// The traffic split, and what each version's lists have led to.

import { ApiError, get } from "../core/api.js";
import { count, moment, percent } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { change } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { Bars } from "../parts/charts.js";
import { FieldRow, Form, Select, useAction } from "../parts/form.js";
import { Badge, Card, Loaded, Notes, Prose, Table } from "../parts/layout.js";
import { endSplit, sharesText, splitTraffic } from "./changes.js";

const NEWEST_OFFERED = 8;

export function TrafficTab({ model, query }) {
  const [notes, setNotes] = useState([]);
  const onSplit = (traffic) => {
    setNotes(traffic.notes);
    change({ split: null });
  };
  const { split, live } = model;
  const end = () => endSplit(model, () => change({ split: split.id }));
  let about = "No version is live. Promote one first.";
  if (split) about = `Since ${moment(split.since)}: ${sharesText(split.shares)}.`;
  else if (live)
    about = `Version ${live} answers everyone. Give another a share to test it on real users.`;
  return html`
    <div class="grid">
      <${Card} title="Traffic split" about=${about}
        actions=${split && html`<button class="small" onClick=${end}>End the split</button>`}>
        ${live && html`<${Shares} key=${model.revision} model=${model} onSplit=${onSplit} />`}
        ${split && html`<${Notes} notes=${notes} />`}
      <//>
      <${OnlineResults} model=${model} splitId=${query.get("split")} />
    </div>`;
}

function Shares({ model, onSplit }) {
  const now = model.split?.shares ?? { [model.live]: 1 };
  const newest = model.versions.slice(-NEWEST_OFFERED).map(({ version }) => version);
  const offered = [...new Set([...Object.keys(now).map(Number), ...newest])].sort((a, b) => b - a);
  const [typed, setTyped] = useState({});
  const percentOf = (version) => typed[version] ?? Number((100 * (now[version] ?? 0)).toFixed(4));
  const [submit, { error }] = useAction(() => {
    const given = offered.filter((version) => percentOf(version) > 0);
    const total = given.reduce((sum, version) => sum + Number(percentOf(version)), 0);
    if (Math.abs(total - 100) > 0.05) {
      throw new ApiError(`The shares add up to ${percent(total / 100)}, not 100%.`, 422, "shares");
    }
    if (given.length < 2)
      throw new ApiError("Give a share to two versions or more.", 422, "shares");
    splitTraffic(model, Object.fromEntries(given.map((n) => [n, percentOf(n) / 100])), onSplit);
  });
  if (offered.length < 2) return html`<p>A split needs a second version.</p>`;
  return html`
    <${Form} onSubmit=${submit} error=${error}
      buttons=${html`<button class="primary">${model.split ? "Change the split" : "Split"}</button>`}>
      <${FieldRow} at="shares">
        ${offered.map(
          (version) => html`
          <label class="share" key=${version}>
            <span>Version ${version} ${version === model.live && html`<${Badge} kind="good">live<//>`}</span>
            <input type="number" min="0" max="100" step="any" value=${percentOf(version)}
              aria-label="Share of version ${version}"
              onInput=${(event) => setTyped({ ...typed, [version]: event.target.value })} /> %
          </label>`,
        )}
      <//>
    <//>`;
}

// One sentence gives the API's address of the last split, which the choice of period has here.
const isForPeople = (sentence) => !sentence.includes("?split=");

function OnlineResults({ model, splitId }) {
  const parts = ["models", model.name];
  const traffic = useRemote(parts, () => get([...parts, "traffic"]), { stamp: model.revision });
  const remote = useRemote(
    [parts, splitId ?? model.split?.id],
    () => get([...parts, "online"], { split: splitId }),
    { every: 5 },
  );
  const earlier = (traffic.data?.earlier_splits ?? []).map(({ id, since, shares }) => [
    id,
    `${moment(since)}, versions ${Object.keys(shares).join(" and ")}`,
  ]);
  const choice =
    earlier.length > 0 &&
    html`
    <${Select} aria-label="Period" blank=${model.split ? "The running split" : "All lists"}
      options=${earlier} value=${splitId} onValue=${(split) => change({ split })} />`;
  return html`
    <${Card} title="Online results" actions=${choice}>
      <${Loaded} remote=${remote}>${({ summary, versions }) => html`
        ${summary.filter(isForPeople).map((sentence) => html`<p><${Prose} text=${sentence} /></p>`)}
        <${Rates} versions=${versions} />
        <${Table} head=${["Version", "Lists", "Users"]} rows=${versions.map((each) => ({
          key: each.version,
          cells: [each.version, count(each.lists), count(each.users)],
        }))} />`}
      <//>
    <//>`;
}

function Rates({ versions }) {
  const types = new Set(versions.flatMap(({ events }) => events.map(({ type }) => type)));
  const barsOf = (wanted) =>
    versions.flatMap(({ version, events }) =>
      events
        .filter(({ type }) => type === wanted)
        .map(({ rate, low, high }) => ({
          name: `Version ${version}`,
          value: rate,
          low,
          high,
          text: html`${percent(rate)} <span class="faint">(${percent(low)} to ${percent(high)})</span>`,
        })),
    );
  return [...types].map(
    (type) => html`
    <h3>Lists that led to ${type ? `“${type}”` : "an event"}, with 95% intervals</h3>
    <${Bars} bars=${barsOf(type)} />`,
  );
}
