// The job that is being edited. Edits survive a reload, Back, and a new draft of the same log.

import { useEffect, useStored } from "../core/view.js";
import { isSame, mergeJobs } from "./merge.js";

const STORED_AS = "shardrec-edits";
const KEPT = 5;

// `edits` is {job, base, request, text, isYaml}, or null while it waits for a draft. `job` was made
// from the draft `base`, which answered `request`. `text` is null while it lags behind `job`. With
// `isYaml`, it is `job` that lags. `first` is the {job, request} of a stored job to start from.
export function useEdits(request, draft, first) {
  const [stored, setStored] = useStored(sessionStorage, STORED_AS);
  const key = JSON.stringify(first?.job ?? request.path[0] ?? null);
  const others = (stored ?? []).filter((each) => each.key !== key);
  const own = stored?.find((each) => each.key === key);
  const edits = current(own, request, draft, first);
  const save = (next) => setStored([{ ...next, key }, ...others].slice(0, KEPT));
  const store = (changes) => save({ ...edits, lostModel: false, ...changes });
  // The next draft is to replace these keys, even if they have been edited.
  function redraft(keys) {
    const earlier = edits ?? own ?? first;
    if (earlier) save({ ...earlier, redrafted: [...(earlier.redrafted ?? []), ...keys] });
  }
  // A later merge needs the draft of a stored job's own files, even if nothing is edited.
  useEffect(() => {
    if (first && edits?.base && !own?.base) store({});
  }, [edits?.base]);
  const isEdited = Boolean(
    edits && (edits.isTyped || !isSame(edits.job, first?.job ?? edits.base)),
  );
  return { edits, isEdited, store, redraft, forget: () => setStored(others) };
}

function current(stored, request, draft, first) {
  const earlier = stored ?? first;
  if (earlier?.isYaml) return earlier;
  if (earlier && !earlier.redrafted && isSame(earlier.request, request)) {
    return { ...earlier, base: earlier.base ?? draft?.job };
  }
  if (!draft) return null;
  const fresh = { job: draft.job, base: draft.job, request, text: draft.text };
  if (!earlier) return fresh;
  const merged = mergeJobs(earlier.base, earlier.job, draft.job, earlier.redrafted);
  return isSame(merged.job, draft.job)
    ? { ...fresh, ...merged }
    : { ...fresh, ...merged, text: null };
}
