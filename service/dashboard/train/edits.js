// Keeps what has been changed in the last few job files, for a reload and for Back.

import { useStored } from "../core/view.js";
import { changedKeys } from "./sections.js";

const STORED_AS = "shardrec-edited-jobs";
const KEPT = 5;

// `edits` is {job, text, isYaml}. `text` is null while it lags behind `job`. With `isYaml`, it is
// `job` that lags.
export function useEdits(source, draft) {
  const [stored, setStored] = useStored(sessionStorage, STORED_AS);
  const all = stored ?? [];
  const origin = JSON.stringify([source, draft.job]);
  const log = source.path?.[0];
  const related = all.filter((each) => each.origin === origin || (log && each.log === log));
  const edits =
    related.find((each) => each.origin === origin) ?? firstEdits(draft, related[0]?.job);
  return {
    edits,
    isEdited: related.length > 0,
    store(changes) {
      const others = all.filter((each) => each.origin !== origin);
      setStored([{ ...edits, ...changes, origin, log }, ...others].slice(0, KEPT));
    },
    forget: () => setStored(all.filter((each) => !related.includes(each))),
  };
}

// When a log is drafted anew, the name and the choice of going live stay: no role bears on those.
function firstEdits(draft, earlier) {
  const job = changedKeys(draft.job, earlier && { name: earlier.name, promote: earlier.promote });
  const isAsDrafted = job.name === draft.job.name && job.promote === draft.job.promote;
  return { job, text: (isAsDrafted && draft.text) || null, isYaml: false };
}
