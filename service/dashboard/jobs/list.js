// All jobs, a page at a time.

import { get } from "../core/api.js";
import { capitalized, count, duration, moment } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { change, changed, href } from "../core/router.js";
import { KINDS } from "../core/terms.js";
import { html } from "../core/view.js";
import { Select } from "../parts/form.js";
import { Badge, Card, Empty, Loaded, PageHead, Prose, Table } from "../parts/layout.js";
import { isUnfinished, progressText, StateBadge, STATES } from "./state.js";

const PAGE_SIZE = 20;

export function JobsPage({ query }) {
  const page = Math.max(1, parseInt(query.get("page"), 10) || 1);
  const asked = { limit: PAGE_SIZE, offset: (page - 1) * PAGE_SIZE, state: query.get("state") };
  const remote = useRemote(asked, () => get(["jobs"], asked), { every: 2 });
  const states = Object.keys(STATES).map((state) => [state, capitalized(state)]);
  return html`
    <${PageHead} title="Jobs">
      <${Select} aria-label="State" blank="All states" options=${states} value=${asked.state}
        onValue=${(state) => change({ state, page: null })} />
    <//>
    <${Card}>
      <${Loaded} remote=${remote}>${({ jobs, total }) =>
        total === 0
          ? html`
          <${Empty} title=${asked.state ? `No job is ${asked.state}` : "No jobs yet"}>
            <a class="button" href=${href(["train"])}>Train a model</a>
          <//>`
          : html`
          <${Table} stacks head=${["Job", "State", "Kind", "Submitted", "Ran for", "Outcome"]}
            rows=${jobs.map(row)} />
          <${Pager} page=${page} shown=${jobs.length} total=${total} />`}
      <//>
    <//>`;
}

function row(job) {
  const name = html`
    <a href=${href(["jobs", job.id])}><b>${job.name}</b> <span class="id">${job.id}</span></a>`;
  const cells = [
    name,
    html`<${StateBadge} job=${job} />`,
    KINDS[job.kind],
    html`<time>${moment(job.created)}</time>`,
    job.seconds > 0 && html`<time>${duration(job.seconds)}</time>`,
    outcome(job),
  ];
  return { key: job.id, cells };
}

function outcome(job) {
  const { result, evaluation, error } = job;
  if (isUnfinished(job)) return progressText(job);
  if (result) {
    const address = href(["models", job.name, "versions", result.version]);
    return html`<a href=${address}>Version ${result.version}</a>
      ${result.held.length > 0 && html` <${Badge} kind="warm">held<//>`}`;
  }
  if (evaluation) return `Measured on ${evaluation.path}`;
  return error && html`<span class="clamped"><${Prose} text=${error} /></span>`;
}

function Pager({ page, shown, total }) {
  const before = (page - 1) * PAGE_SIZE;
  const last = Math.ceil(total / PAGE_SIZE);
  const link = (to, text) =>
    html`<a class="button small" href=${changed({ page: to })}>${text}</a>`;
  return html`
    <nav class="row pager" aria-label="Pages">
      <span class="faint">
        ${shown ? `${count(before + 1)}–${count(before + shown)}` : "None"} of ${count(total)}
      </span>
      ${page > 1 && link(Math.min(page - 1, last), "Newer")}
      ${page < last && link(page + 1, "Older")}
    </nav>`;
}
