// Data from the server, as component state.

import { createContext, shared, useContext, useEffect, useState } from "./view.js";

// Counts the changes made from this page. Each makes what is on show load again.
const changes = shared(0);
export const reloadAll = () => changes.set(changes.get() + 1);

// Returns {data, error}, and neither while it loads. Nothing is loaded while `key` is null.
//
// `key` names what `load` fetches. A reply is only ever returned under its own key, so it cannot
// show under another's heading. A new `stamp`, or `every` seconds, loads the same thing again, and
// the earlier data stays meanwhile. `once` is for what is costly, and follows from its key alone.
export function useRemote(key, load, { stamp, every, once } = {}) {
  const name = JSON.stringify(key);
  const [state, setState] = useState({});
  const changeCount = changes.use();

  useEffect(() => {
    if (key == null) return undefined;
    let isCurrent = true;
    let timer;
    async function poll(isFirst) {
      let seconds = every;
      if (isFirst || !document.hidden) {
        try {
          const data = await load();
          if (isCurrent) setState({ name, data, time: new Date() });
        } catch (error) {
          if (isCurrent) setState((old) => ({ ...(old.name === name && old), name, error }));
          if (error.status === 0) seconds ??= 3; // until the server is back
        }
      }
      if (isCurrent && seconds) timer = setTimeout(poll, seconds * 1000);
    }
    poll(true);
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [name, JSON.stringify(stamp), every, once ? 0 : changeCount]);

  return state.name === name ? state : {};
}

// The shell polls the summaries of all models, and the pages read them from here.
export const Summaries = createContext([]);
export const useSummaries = () => useContext(Summaries);
export const useSummary = (name) => useSummaries().find((model) => model.name === name);
