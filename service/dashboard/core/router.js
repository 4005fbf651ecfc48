// The address after `#` says all that a page shows, so that a reload or a link keeps the place.

import { queryString } from "./api.js";
import { shared } from "./view.js";

function current() {
  const [path, ...search] = location.hash.slice(1).split("?");
  const query = new URLSearchParams(search.join("?"));
  return { parts: path.split("/").filter(Boolean), query };
}

// Names of models and ids of jobs need no escapes. Whatever a user wrote goes in the query.
export const route = shared(current());

export const href = (parts, query = {}) => `#/${parts.join("/")}${queryString(query)}`;

export function go(address) {
  history.pushState(null, "", address);
  follow();
}

// The present address, with these keys of its query changed. null removes one.
export function changed(changes, parts = route.get().parts) {
  const { query } = route.get();
  const kept = Object.fromEntries([...query.keys()].map((name) => [name, query.getAll(name)]));
  return href(parts, { ...kept, ...changes });
}

export const change = (changes) => go(changed(changes));

// For a default, which Back should not stop at.
export function settle(address) {
  history.replaceState(null, "", address);
  follow();
}

function follow() {
  const earlier = route.get().parts.join("/");
  route.set(current());
  if (route.get().parts.join("/") !== earlier) scrollTo(0, 0);
}

addEventListener("hashchange", follow);

// An object that is kept in the query as JSON. An address may have been cut short or edited.
export function objectIn(query, name) {
  try {
    return { ...JSON.parse(query.get(name)) };
  } catch {
    return {};
  }
}
