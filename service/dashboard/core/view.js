// Preact, with htm's templates in place of JSX. A value in a template is text, never markup.

import { useLayoutEffect, useState } from "../vendor/hooks.js";
import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";

export * from "../vendor/hooks.js";
export { createContext, render } from "../vendor/preact.js";
export const html = htm.bind(h);

// A value that code outside components can set, and that components follow with `use`.
export function shared(value) {
  const listeners = new Set();
  return {
    get: () => value,
    set(next) {
      value = next;
      listeners.forEach((listener) => listener({}));
    },
    use() {
      const [, redraw] = useState();
      const drawn = value;
      useLayoutEffect(() => {
        listeners.add(redraw);
        if (value !== drawn) redraw({});
        return () => listeners.delete(redraw);
      }, []);
      return value;
    },
  };
}

// State that outlives a reload. `storage` is sessionStorage or localStorage.
export function useStored(storage, name) {
  const [value, setValue] = useState(() => JSON.parse(storage.getItem(name)));
  const store = (next) => {
    setValue(next);
    storage.setItem(name, JSON.stringify(next));
  };
  return [value, store];
}
