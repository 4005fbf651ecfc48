// One model: its heading, its tabs, and the list of its versions.

import { get } from "../core/api.js";
import { moment, size } from "../core/format.js";
import { useRemote, useSummary } from "../core/remote.js";
import { href } from "../core/router.js";
import { html } from "../core/view.js";
import { Badge, Card, Guarded, Loaded, Notice, PageHead, Table, Tabs } from "../parts/layout.js";
import { deleteVersion, rollBack } from "./changes.js";
import { Comparison } from "./compare.js";
import { DriftTab } from "./drift.js";
import { isHeld } from "./held.js";
import { LiveBadges, Troubles } from "./list.js";
import { ScenariosTab } from "./scenarios.js";
import { ScheduleTab } from "./schedule.js";
import { baselineVerdict, scoreText, servedBytes } from "./scores.js";
import { TrafficTab } from "./traffic.js";
import { LiveOrPromote, VersionReport } from "./version.js";

// Each has its name, its component, and perhaps a test of the versions that it applies to.
const TABS = {
  versions: ["Versions", Versions],
  compare: ["Compare", Comparison],
  traffic: ["Traffic", TrafficTab],
  scenarios: ["Scenarios", ScenariosTab, ({ user, item }) => user && item],
  schedule: ["Schedule", ScheduleTab],
  drift: ["Drift", DriftTab, ({ task }) => task !== "retrieval"],
};

export function ModelPage({ name, rest, query }) {
  const remote = useRemote(name, () => get(["models", name]), { stamp: useSummary(name) });
  const tab = Object.hasOwn(TABS, rest[0]) ? rest[0] : "versions";
  const [, Tab] = TABS[tab];
  const applies = ([, [, , test]]) => !test || remote.data?.versions.some(test);
  const tabs = Object.entries(TABS)
    .filter(applies)
    .map(([each, [text]]) => ({
      text,
      href: href(["models", name, each]),
      isCurrent: each === tab,
    }));
  return html`
    <${Loaded} remote=${remote}>${(model) => html`
      <${PageHead} title=${name} above=${html`<a href=${href(["models"])}>Models</a>`}
        badges=${html`<${LiveBadges} model=${model} />`}>
        ${
          model.previous &&
          html`
          <button onClick=${() => rollBack(model)}>Roll back to ${model.previous}</button>`
        }
        <a class="button" href=${href(["explore", name])}>Explore</a>
      <//>
      ${model.damaged.live && html`<${Notice} kind="bad">${model.damaged.live}<//>`}
      <${Tabs} label="This model" tabs=${tabs} />
      <${Guarded} key=${rest.join("/")}>
        <${Tab} model=${model} number=${rest[1]} query=${query} />
      <//>`}
    <//>`;
}

function Versions({ model, number, query }) {
  if (number) return html`<${VersionReport} model=${model} number=${number} query=${query} />`;
  const damaged = Object.entries(model.damaged).filter(([key]) => key !== "live");
  const rows = [
    ...model.versions.map((result) => versionRow(model, result)),
    ...damaged.map(([version, reason]) => damagedRow(model, Number(version), reason)),
  ].sort((one, other) => other.key - one.key);
  const head = ["Version", "Traffic", "Validation", "Against the best baseline", "Size", "Made"];
  return html`
    <${Troubles} model=${model} />
    <${Card}><${Table} stacks head=${head} rows=${rows} /><//>`;
}

function versionRow(model, result) {
  const { version } = result;
  const cells = [
    html`<a href=${href(["models", model.name, "versions", version])}><b>Version ${version}</b></a>`,
    html`
      <span class="row">
        ${isHeld(model, result) && html`<${Badge} kind="warm">held<//>`}
        <${LiveOrPromote} model=${model} version=${version} />
      </span>`,
    scoreText(result),
    baselineVerdict(result),
    size(servedBytes(result)),
    html`<time>${moment(result.created)}</time>`,
  ];
  return { key: version, cells };
}

function damagedRow(model, version, reason) {
  const remove = () => deleteVersion(model, version);
  const cells = [
    html`<b>Version ${version}</b>`,
    version === model.live
      ? html`<${Badge} kind="bad">live<//>`
      : html`<button class="small" onClick=${remove}>Delete</button>`,
    html`<${Badge} kind="bad">damaged<//>`,
    reason,
  ];
  return { key: version, cells };
}
