// How good a version is, and where that comes from. A `report` is a result, or one of its labels.

import { count, counted, figure, percent, signed } from "../core/format.js";
import { change } from "../core/router.js";
import {
  baselinesOf,
  MAIN_METRICS,
  METRIC_MEANINGS,
  metricName,
  PARTS,
  scorerName,
  SEGMENTS,
} from "../core/terms.js";
import { html } from "../core/view.js";
import { Bars, Chart, measured } from "../parts/charts.js";
import { Card, Table } from "../parts/layout.js";
import { shareAxis } from "../parts/ticks.js";
import { mainValue, partsOf, standardError, verdictSentence } from "./scores.js";

const FIRST_FEATURES = 12;

export function Baselines({ report, part }) {
  const metric = MAIN_METRICS[report.task];
  const bars = ["served", ...baselinesOf(report.task)]
    .filter((scorer) => mainValue(report, scorer, part) != null)
    .map((scorer) => ({
      name: scorerName(scorer, report.task),
      kind: scorer === "served" ? "accent" : "plain",
      ...measured(mainValue(report, scorer, part), standardError(report, scorer, part), figure),
    }));
  const parts = partsOf(report);
  const choice =
    parts.length > 1 &&
    parts.map(
      (each) => html`
    <button class="small" aria-pressed=${each === part} onClick=${() => change({ part: each })}>
      ${PARTS[each]}
    </button>`,
    );
  return html`
    <${Card} title="Against the baselines" actions=${choice}
      about="${metricName(metric)}: ${METRIC_MEANINGS[metric]}">
      <${Bars} bars=${bars} />
      <p>${verdictSentence(report.against_baseline[part], report.task)}</p>
      <details>
        <summary>Show all figures</summary>
        <${AllMetrics} report=${report} part=${part} />
      </details>
    <//>`;
}

export function Replay({ result, part }) {
  const { metrics, standard_errors: errors, against_baseline: test } = result.replay[part];
  const metric = MAIN_METRICS[result.task];
  const bars = Object.keys(metrics).map((scorer) => ({
    name: scorerName(scorer, result.task),
    kind: scorer === "served" ? "accent" : "plain",
    ...measured(metrics[scorer][metric], errors[scorer], figure),
  }));
  return html`
    <${Card} title="With live events"
      about="${metricName(metric)} of a list that is asked for just before each held-out event.">
      <${Bars} bars=${bars} />
      <p>${verdictSentence(test, result.task)}</p>
    <//>`;
}

function AllMetrics({ report, part }) {
  const metrics = Object.keys(report.metrics.served[part]);
  const scorers = Object.entries(report.metrics).filter(([, byPart]) => byPart[part]);
  const segments = Object.entries(report.segments ?? {}).filter(([, byPart]) => byPart[part]);
  const rows = [
    ...scorers.map(([scorer, byPart]) => [
      scorerName(scorer, report.task),
      ...metrics.map((name) => figure(byPart[part][name])),
    ]),
    ...segments.map(([name, byPart]) => [
      `${SEGMENTS[name] ?? name} (${counted(byPart[part].users, "user")})`,
      figure(byPart[part].metric),
    ]),
  ];
  const head = [PARTS[part], ...metrics.map(metricName)];
  return html`<${Table} head=${head} rows=${rows.map((cells, key) => ({ key, cells }))} />`;
}

export function Sources({ result }) {
  const metric = metricName(MAIN_METRICS[result.task]);
  const bars = result.sources.map(({ name, used, gain, standard_error: error }) => ({
    name: `${scorerName(name, result.task)}${used ? "" : " (not used)"}`,
    kind: used ? "accent" : "plain",
    ...(gain == null ? { value: 0, text: "not measured" } : measured(gain, error, signed)),
  }));
  return html`
    <${Card} title="Sources"
      about="The model blends these. Each bar is the validation ${metric} that one adds to the others.">
      <${Bars} bars=${bars} />
    <//>`;
}

export function Importance({ report }) {
  const metric = metricName(MAIN_METRICS[report.task]);
  const bars = report.importance.map(({ feature, drop, standard_error: error }) => ({
    name: feature,
    ...measured(drop, error, figure),
  }));
  const others = bars.slice(FIRST_FEATURES);
  const rows = others.map(({ name, text }) => ({ key: name, cells: [name, text] }));
  return html`
    <${Card} title="Feature importance"
      about="How much worse the validation ${metric} gets when one feature is shuffled.">
      <${Bars} bars=${bars.slice(0, FIRST_FEATURES)} />
      ${
        others.length > 0 &&
        html`
        <details>
          <summary>Show the other ${count(others.length)}</summary>
          <${Table} head=${["Feature", `${metric} lost`]} rows=${rows} />
        </details>`
      }
    <//>`;
}

export function Calibration({ report, part }) {
  const bins = report.reliability[part];
  const points = bins.map(({ rows, predicted, observed }) => ({
    x: predicted,
    y: observed,
    text: `${counted(rows, "row")}: ${percent(predicted)} predicted, ${percent(observed)} observed`,
  }));
  const top = Math.max(...points.flatMap(({ x, y }) => [x, y]));
  const diagonal = [
    { x: 0, y: 0 },
    { x: top, y: top },
  ];
  const series = [
    { name: "Exactly right", kind: "plain dashed", points: diagonal, hasLine: true },
    { name: "This version", kind: "accent", points, hasLine: true, hasDots: true },
  ];
  return html`
    <${Card} title="Calibration" about="Of the rows that get a chance of 30%, 30% should be a yes.">
      <${Chart} title="Observed rate in the ${PARTS[part].toLowerCase()} rows"
        xName="Predicted chance" xAxis=${shareAxis} yAxis=${shareAxis} series=${series} />
    <//>`;
}
