// The rules as the form has them, in the address, and as the selection of a request.

import { change, objectIn } from "../core/router.js";
import { typedValues } from "../parts/form.js";
import { valuesOf } from "./catalogue.js";

export const TESTS = { in: "is", not_in: "is not", at_least: "is at least", at_most: "is at most" };
const LISTS = ["filter", "boost", "max_per", "pin", "exclude"];

// `filter`, `boost` and `max_per` are rows of {column, test, value, factor}, filled in or not.
export function readRules(query) {
  const given = objectIn(query, "rules");
  const list = (key) => (Array.isArray(given[key]) ? given[key].filter(Boolean) : []);
  return { ...given, ...Object.fromEntries(LISTS.map((key) => [key, list(key)])) };
}

const isSet = ([, value]) => value != null && value.length !== 0;

export function changeRules(rules, changes) {
  const kept = Object.entries({ ...rules, ...changes }).filter(isSet);
  change({ rules: kept.length ? JSON.stringify(Object.fromEntries(kept)) : null });
}

export const isFilledIn = ({ value }) => Boolean(value?.trim());

export const ruledColumns = ({ filter, boost, max_per: caps }) =>
  [...filter, ...boost, ...caps].map(({ column }) => column);

// What the sampled items have in a column. For a column of lists, their members.
export function choicesFor({ sample }, column) {
  const values = valuesOf(sample, column);
  const isList = values.some((value) => value.includes("|"));
  return { isList, values: [...new Set(values.flatMap((value) => value.split("|")))].sort() };
}

function asCondition({ column, test, value }, catalogue) {
  if (test.startsWith("at_"))
    return { column, [test]: Number.isFinite(Number(value)) ? Number(value) : value };
  const { isList, values: known } = choicesFor(catalogue, column);
  const values = known.includes(value) ? [value] : typedValues(value);
  return { column, [test]: values, ...(isList && { separator: "|" }) };
}

export function asSelection(rules, verb, catalogue) {
  const condition = (row) => asCondition(row, catalogue);
  const caps = rules.max_per.filter(isFilledIn).map(({ column, value }) => [column, Number(value)]);
  const selection = {
    k: Number(rules.k ?? 10),
    filter: rules.filter.filter(isFilledIn).map(condition),
    boost: rules.boost
      .filter(isFilledIn)
      .map((row) => ({ filter: [condition(row)], factor: Number(row.factor) })),
    max_per: caps.length ? Object.fromEntries(caps) : null,
    diversity: Number(rules.diversity) || null,
    pin: rules.pin.map((id, place) => ({ id, position: place + 1 })),
    exclude: rules.exclude,
    exclude_seen: verb === "recommend" && rules.seen ? rules.seen === "exclude" : null,
    rerank: verb === "recommend" ? rules.rerank : null,
  };
  return Object.fromEntries(Object.entries(selection).filter(isSet));
}
