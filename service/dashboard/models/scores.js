// Reads the figures of a report: a version's result, or that of one of its labels.

import { figure, percent } from "../core/format.js";
import {
  baselinesOf,
  isLowerBetter,
  MAIN_METRICS,
  metricName,
  PARTS,
  scorerName,
} from "../core/terms.js";

export const mainValue = (report, scorer, part) =>
  report.metrics[scorer]?.[part]?.[MAIN_METRICS[report.task]];

export const standardError = (report, scorer, part) => report.standard_errors[scorer]?.[part];

// The bytes that serving reads. Of an older version only the tables' are known.
export const servedBytes = (result) =>
  Object.values(result.served_bytes).reduce((sum, bytes) => sum + bytes, 0) ||
  result.compression.bytes;

export const partsOf = (report) =>
  Object.keys(PARTS).filter((part) => report.metrics.served?.[part]);

export function scoreText(report) {
  const value = mainValue(report, "served", "valid");
  return value == null
    ? "Not measured"
    : `${metricName(MAIN_METRICS[report.task])} ${figure(value)}`;
}

// Against the best baseline: {baseline, gain, isClear}, where `gain` is relative. Or else null.
export function lead(report, part = "valid") {
  const sign = isLowerBetter(MAIN_METRICS[report.task]) ? -1 : 1;
  const value = (scorer) => mainValue(report, scorer, part);
  const test = report.against_baseline[part];
  const [best] = baselinesOf(report.task)
    .filter((scorer) => value(scorer))
    .sort((one, other) => sign * (value(other) - value(one)));
  const baseline = test?.against ?? best;
  if (!baseline || !value(baseline) || value("served") == null) return null;
  const difference = sign * (value("served") - value(baseline));
  // The verdict is the server's. A version of an earlier release has none.
  const isClear = Boolean(test) && test.verdict !== "undecided";
  return { baseline, gain: difference / value(baseline), isClear };
}

export function leadText(report, part) {
  const found = lead(report, part);
  if (!found) return null;
  const { baseline, gain } = found;
  const name = scorerName(baseline, report.task).toLowerCase();
  if (Math.abs(gain) < 0.0005) return `level with ${name}`;
  if (gain >= 1) return `${(1 + gain).toFixed(1)} times as good as ${name}`;
  const amount = percent(Math.abs(gain), Math.abs(gain) < 0.1 ? 1 : 0);
  return `${amount} ${gain > 0 ? "better" : "worse"} than ${name}`;
}

export function verdict(report, part = "valid") {
  const found = lead(report, part);
  if (!found) return "";
  const metric = `${PARTS[part].toLowerCase()} ${metricName(MAIN_METRICS[report.task])}`;
  const doubt = found.isClear ? "" : " The difference may be chance.";
  return `By ${metric} it is ${leadText(report, part)}, the best baseline.${doubt}`;
}
