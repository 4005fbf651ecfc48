// What each version's lists have led to.

import { get } from "../core/api.js";
import { amount, count, moment, percent } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { change } from "../core/router.js";
import { html } from "../core/view.js";
import { Bars } from "../parts/charts.js";
import { Select } from "../parts/form.js";
import { Card, Loaded, Prose, Table } from "../parts/layout.js";

const ALL_LISTS = "all";

export function OnlineResults({ model, query }) {
  const parts = ["models", model.name, "traffic"];
  const traffic = useRemote([parts, model.revision], () => get(parts));
  return html`
    <${Card} title="Online results">
      <${Loaded} remote=${traffic}>${(data) => html`<${Period} ...${{ model, query }} traffic=${data} />`}<//>
    <//>`;
}

// The newest split stays on show after it ends, because only a split compares versions fairly.
function Period({ model, query, traffic }) {
  const { split, earlier_splits: earlier } = traffic;
  const periods = [
    ...(split ? [[split.id, "The running split"]] : []),
    ...earlier.map(({ id, since, shares }) => [
      id,
      `The split of ${moment(since)}, versions ${Object.keys(shares).join(" and ")}`,
    ]),
    ...(split ? [] : [[ALL_LISTS, "All lists, not split at random"]]),
  ];
  const [period] = periods.find(([id]) => String(id) === query.get("split")) ?? periods[0];
  const load = () =>
    get(["models", model.name, "online"], { split: period === ALL_LISTS ? null : period });
  const remote = useRemote([model.name, period], load, { every: 5 });
  const scenarios = remote.data?.scenarios ?? [];
  const chosen = scenarios.find(({ scenario }) => scenario === query.get("scenario"));
  return html`
    <div class="row">
      ${
        periods.length > 1 &&
        html`
        <${Select} aria-label="Period" options=${periods} value=${period}
          onValue=${(value) => change({ split: value })} />`
      }
      ${
        scenarios.length > 0 &&
        html`
        <${Select} aria-label="Scenario" blank="All scenarios" value=${chosen?.scenario}
          options=${scenarios.map(({ scenario }) => scenario)}
          onValue=${(scenario) => change({ scenario })} />`
      }
    </div>
    <${Loaded} remote=${remote}>${(results) => html`<${Results} ...${chosen ?? results} />`}<//>`;
}

function Results({ summary, versions }) {
  const rows = versions.map(({ version, lists, users }) => ({
    key: version,
    cells: [version, count(lists), count(users)],
  }));
  const named = (type, otherwise) => (type ? `“${type}”` : otherwise);
  return html`
    ${summary.map((sentence) => html`<p><${Prose} text=${sentence} /></p>`)}
    <${Intervals} versions=${versions} list="events" figure="rate" asText=${percent}
      heading=${({ type }) => `Lists that led to ${named(type, "an event")}`} />
    <${Intervals} versions=${versions} list="values" figure="capped" asText=${amount}
      heading=${({ type, cap }) => `Value of ${named(type, "events")} per user, capped at ${amount(cap)}`} />
    <${Table} head=${["Version", "Lists", "Users"]} rows=${rows} />`;
}

// One chart for each type of event. `list` and `figure` are keys of a version's results.
function Intervals({ versions, list, figure, asText, heading }) {
  const all = versions.flatMap((each) =>
    each[list].map((row) => ({ ...row, version: each.version })),
  );
  const bar = ({ version, low, high, [figure]: value }) => ({
    name: `Version ${version}`,
    value,
    low,
    high,
    text: html`${asText(value)} <span class="faint">(${asText(low)} to ${asText(high)})</span>`,
  });
  return [...Map.groupBy(all, ({ type }) => type).values()].map(
    (rows) => html`
    <h3>${heading(rows[0])}, with 95% intervals</h3>
    <${Bars} bars=${rows.map(bar)} />`,
  );
}
