// Every model. Each loads its own figures, so one that is damaged spoils no other.

import { get } from "../core/api.js";
import { moment, size } from "../core/format.js";
import { useRemote, useSummaries } from "../core/remote.js";
import { href } from "../core/router.js";
import { TASKS } from "../core/terms.js";
import { html } from "../core/view.js";
import { Badge, Card, Empty, Facts, Loaded, Notice, PageHead } from "../parts/layout.js";
import { isHeld } from "./held.js";
import { TROUBLES, useSchedule } from "./schedule.js";
import { baselineVerdict, scoreText, servedBytes } from "./scores.js";

export function ModelsPage() {
  const models = useSummaries();
  return html`
    <${PageHead} title="Models">
      ${models.length > 0 && html`<a class="button" href=${href(["train"])}>Train a model</a>`}
    <//>
    ${models.length === 0 && html`<${Card}><${NoModels} /><//>`}
    <div class="grid">
      ${models.map((model) => html`<${ModelCard} key=${model.name} model=${model} />`)}
    </div>`;
}

export function NoModels() {
  const running = useRemote("running", () => get(["jobs"], { state: "running" }), { every: 3 });
  const job = running.data?.jobs[0];
  return html`
    <${Empty} title="No models yet">
      <p>
        Start with a file that says who bought, watched or clicked what, such as an export of your
        orders. shardrec drafts the rest, and you check it.
      </p>
      <a class="button primary" href=${href(["train"])}>Train a model</a>
      ${job && html`<p><a href=${href(["jobs", job.id])}>${job.name} is being trained now.</a></p>`}
    <//>`;
}

export function LiveBadges({ model }) {
  return html`
    ${
      model.live
        ? html`<${Badge} kind="good">version ${model.live} is live<//>`
        : html`<${Badge} kind="warm">none is live<//>`
    }
    ${model.split && html`<${Badge} kind="accent">split<//>`}`;
}

// What needs a person: a newest version that is held, or a schedule that does not work.
export function Troubles({ model }) {
  const { name, versions } = model;
  const number = versions.at(-1)?.version ?? versions.at(-1);
  const load = () => get(["models", name, "versions", number]);
  const newest = useRemote(number > model.live ? [name, number] : null, load).data;
  const troubles = useSchedule(name, 30).data?.troubles.filter((each) => each !== "held") ?? [];
  return html`
    ${
      newest &&
      isHeld(model, newest) &&
      html`
      <${Notice} kind="warm">
        Version ${number} is held. <a href=${href(["models", name, "versions", number])}>See why</a>
      <//>`
    }
    ${
      troubles.length > 0 &&
      html`
      <${Notice} kind="bad">
        ${TROUBLES[troubles[0]]} <a href=${href(["models", name, "schedule"])}>See the schedule</a>
      <//>`
    }`;
}

function ModelCard({ model }) {
  const { name } = model;
  const shown = model.live ?? model.versions.at(-1);
  const remote = useRemote([name, shown], () => get(["models", name, "versions", shown]));
  return html`
    <${Card}>
      <div class="card-head">
        <div class="row">
          <h2><a href=${href(["models", name])}>${name}</a></h2>
          <${LiveBadges} model=${model} />
        </div>
        <a class="button small" href=${href(["explore", name])}>Explore</a>
      </div>
      ${model.damaged.live && html`<${Notice} kind="bad">${model.damaged.live}<//>`}
      <${Troubles} model=${model} />
      <${Loaded} remote=${remote}>${(result) => html`
        <p class="faint">${TASKS[result.task]}. ${baselineVerdict(result)}.</p>
        <${Facts} facts=${[
          ["Validation", scoreText(result)],
          ["Size", size(servedBytes(result))],
          ["Versions", model.versions.length],
          ["Made", moment(result.created)],
        ]} />`}
      <//>
    <//>`;
}
