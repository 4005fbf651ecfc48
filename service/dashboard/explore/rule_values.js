// The rules as the form has them, in the address, and as the selection of a request.

import { change, objectIn } from "../core/router.js";
import { typedValues } from "../parts/form.js";

export const TESTS = { in: "is", not_in: "is not", at_least: "is at least", at_most: "is at most" };
const LISTS = ["filter", "boost", "max_per", "pin", "exclude"];

// `filter`, `boost` and `max_per` are rows of {column, test, value, isOneValue, factor}.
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

// A row with an empty box is not sent. As a number, the empty text would be 0.
export const isFilledIn = ({ value, factor }) => Boolean(value?.trim()) && factor !== "";

export const ruledColumns = ({ filter, boost, max_per: caps, maximize }) =>
  [...filter, ...boost, ...caps].map(({ column }) => column).concat(maximize ?? []);

function asCondition({ column, test, value, isOneValue }) {
  if (test.startsWith("at_"))
    return { column, [test]: Number.isFinite(Number(value)) ? Number(value) : value };
  return { column, [test]: isOneValue ? [value] : typedValues(value) };
}

export function asSelection(rules, verb) {
  // Of several caps on one column, the smallest comes last and so stands.
  const caps = rules.max_per
    .filter(isFilledIn)
    .map(({ column, value }) => [column, Number(value)])
    .sort(([, one], [, other]) => other - one);
  const isPersonal = ["recommend", "search"].includes(verb);
  const selection = {
    scenario: rules.scenario,
    k: Number(rules.k) || null,
    filter: rules.filter.filter(isFilledIn).map(asCondition),
    boost: rules.boost
      .filter(isFilledIn)
      .map((row) => ({ filter: [asCondition(row)], factor: Number(row.factor) })),
    max_per: caps.length ? Object.fromEntries(caps) : null,
    diversity: Number(rules.diversity) || null,
    explore: Number(rules.explore) || null,
    maximize: rules.maximize,
    pin: rules.pin.map((id, place) => ({ id, position: place + 1 })),
    exclude: rules.exclude,
    exclude_seen: isPersonal && rules.seen ? rules.seen === "exclude" : null,
    rerank: verb === "recommend" ? rules.rerank : null,
  };
  return Object.fromEntries(Object.entries(selection).filter(isSet));
}
