// Reads the figures of a report: a version's result, or that of one of its labels.
//
// Whether one model beats another is always the server's verdict. The page never computes one.

import { figure } from "../core/format.js";
import {
  isLowerBetter,
  MAIN_METRICS,
  metricName,
  PARTS,
  scorerName,
  VERDICTS,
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

// `test` is one of the server's paired tests. A version of an earlier release has none.
export function verdictText(test, task) {
  if (!test) return "Not tested against a baseline";
  return `${VERDICTS[test.verdict]} ${scorerName(test.against, task).replace(/^./, (c) => c.toLowerCase())}`;
}

export function verdictSentence(test, task) {
  const text = verdictText(test, task);
  if (!test) return `${text}.`;
  const metric = MAIN_METRICS[task];
  const direction = test.gain >= 0 === isLowerBetter(metric) ? "lower" : "higher";
  const size = `${figure(Math.abs(test.gain))} ± ${figure(test.standard_error)}`;
  return `${text}: ${metricName(metric)} is ${direction} by ${size}.`;
}

export const baselineVerdict = (report) => verdictText(report.against_baseline.valid, report.task);
