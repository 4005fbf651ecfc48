// What an evaluation on later rows has found.

import { counted, figure, signed } from "../core/format.js";
import { METRIC_MEANINGS, metricName, scorerName, SEGMENTS } from "../core/terms.js";
import { html } from "../core/view.js";
import { Bars, measured } from "../parts/charts.js";
import { Card, Notes, Table } from "../parts/layout.js";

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
      each.difference != null && measured(each.difference, each.difference_error, signed).text,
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
    <//>`;
}
