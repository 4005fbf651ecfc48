// What an evaluation on later rows has found.

import { get } from "../core/api.js";
import { counted, figure, signed } from "../core/format.js";
import { useRemote, useSummary } from "../core/remote.js";
import { href } from "../core/router.js";
import { METRIC_MEANINGS, metricName, scorerName, SEGMENTS } from "../core/terms.js";
import { html } from "../core/view.js";
import { LiveOrPromote } from "../models/version.js";
import { Bars, measured } from "../parts/charts.js";
import { Badge, Card, Notes, Table } from "../parts/layout.js";

const VERDICTS = {
  better: ["good", "better"],
  worse: ["bad", "worse"],
  undecided: ["", "no clear difference"],
};

function Verdict({ verdict, difference, difference_error: error }) {
  const [kind, text] = VERDICTS[verdict] ?? [];
  return html`
    ${text && html`<${Badge} kind=${kind}>${text}<//> `}
    ${difference != null && measured(difference, error, signed).text}`;
}

// The versions that still exist can be opened, compared and promoted from here.
function NextSteps({ name, contenders }) {
  const model = useRemote(name, () => get(["models", name]), { stamp: useSummary(name) }).data;
  const isStored = (number) => model?.versions.some(({ version }) => version === number);
  const versions = contenders.map(({ version }) => version).filter(isStored);
  const [a, b] = versions;
  return html`
    <ul class="chosen" aria-label="Versions">
      ${versions.map(
        (version) => html`
        <li class="row" key=${version}>
          <a href=${href(["models", name, "versions", version])}>Version ${version}</a>
          <${LiveOrPromote} model=${model} version=${version} />
        </li>`,
      )}
    </ul>
    ${
      b &&
      html`
      <p><a class="button" href=${href(["models", name, "compare"], { a, b })}>Compare ${a} and ${b}</a></p>`
    }`;
}

export function Evaluation({ evaluation }) {
  const { contenders, metric, task, rows, users, path, notes } = evaluation;
  const nameOf = ({ name, version }) => (version ? `Version ${version}` : scorerName(name, task));
  const [first] = contenders;
  const metrics = Object.keys(first.metrics);
  const segments = Object.keys(first.segments);
  const bars = contenders
    .filter((each) => each.metrics[metric] != null)
    .map((each) => ({
      name: nameOf(each),
      kind: each.version ? "accent" : "plain",
      ...measured(each.metrics[metric], each.standard_error, figure),
    }));
  const row = (each) => ({
    key: each.name,
    cells: [
      nameOf(each),
      html`<${Verdict} ...${each} />`,
      ...metrics.map((name) => figure(each.metrics[name])),
      ...segments.map((name) => figure(each.segments[name]?.metric)),
    ],
  });
  const head = [
    "",
    `Against ${nameOf(first).toLowerCase()}`,
    ...metrics.map(metricName),
    ...segments.map((name) => SEGMENTS[name] ?? name),
  ];
  const extent = `${counted(rows.used, "row")}${users ? ` of ${counted(users, "user")}` : ""}`;
  return html`
    <${Card} title="${metricName(metric)} on ${path}" about="${extent}. ${METRIC_MEANINGS[metric]}">
      <${Bars} bars=${bars} />
      <${Table} head=${head} rows=${contenders.map(row)} />
      <${Notes} notes=${notes} />
      <${NextSteps} ...${evaluation} />
    <//>`;
}
