// A model's items as people know them: by a title, and a few fields beside it.

import { get } from "../core/api.js";
import { useRemote } from "../core/remote.js";

const SAMPLED_ITEMS = 100;
const SHOWN_FIELDS = 3;
const LONGEST_SHOWN = 60;
const LIKELY_TITLES = [/title/i, /name/i, /descr|label|headline/i];
const IDS_A_CALL = 100;

// {sample, columns, title}: the most popular items, their columns, and the one that seems to name
// them. A title tells most items apart, has letters, and is no link.
export async function loadCatalogue(name, version) {
  const { items } = await get(["models", name, "items"], { limit: SAMPLED_ITEMS, version });
  const columns = [...new Set(items.flatMap(({ fields }) => Object.keys(fields)))];
  const naming = columns.filter((column) => {
    const values = valuesOf(items, column).filter(
      (value) => /\p{L}/u.test(value) && !/^(\w+:\/\/|\[)/.test(value),
    );
    return new Set(values).size > 0.7 * items.length;
  });
  const byName = LIKELY_TITLES.flatMap((pattern) =>
    naming.filter((column) => pattern.test(column)),
  );
  return { sample: items, columns, title: byName[0] ?? naming[0] };
}

const valuesOf = (items, column) => items.map(({ fields }) => fields[column]).filter(Boolean);

// A Map from id to item. Ids that the model lacks are not in it.
export async function loadItems(name, version, ids) {
  const distinct = [...new Set(ids.filter(Boolean))];
  const calls = [];
  for (let start = 0; start < distinct.length; start += IDS_A_CALL) {
    calls.push(
      get(["models", name, "items"], { id: distinct.slice(start, start + IDS_A_CALL), version }),
    );
  }
  const items = (await Promise.all(calls)).flatMap((reply) => reply.items);
  return new Map(items.map((item) => [item.id, item]));
}

export function useItems({ name, version }, ids) {
  return useRemote([name, version], () => loadItems(name, version, ids), { stamp: ids });
}

export const titleOf = (item, { title }) => item.fields?.[title]?.trim() || `Item ${item.id}`;

// A list is stored as `a|b` or as a JSON array.
const readable = (value) =>
  /^\[.*\]$/s.test(value)
    ? value.replaceAll(/[[\]"]/g, "").replaceAll(/,\s*/g, ", ")
    : value.replaceAll("|", ", ");

// Short values of other columns, first those that the rules name.
export function detailsOf(item, { title, ruled }) {
  const fields = Object.entries(item.fields ?? {});
  const others = fields.filter(
    ([column, value]) => column !== title && value && value.length <= LONGEST_SHOWN,
  );
  others.sort(([one], [other]) => ruled.includes(other) - ruled.includes(one));
  const text = ([column, value]) => (/\p{L}/u.test(value) ? readable(value) : `${column} ${value}`);
  return others.slice(0, SHOWN_FIELDS).map(text);
}
