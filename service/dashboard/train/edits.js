// The job that is being edited. Edits survive a reload, Back, and a new draft of the same log.

import { useEffect, useStored } from "../core/view.js";
import { isSame, mergeJobs, withoutRemoved } from "./merge.js";

const STORED_AS = "shardrec-edits";
const KEPT = 5;

// `edits` is {job, base, request, text, isYaml}, or null while it waits for a draft. `job` was made
// from the draft `base`, which answered `request`. `text` is null while it lags behind `job`. With
// `isYaml`, it is `job` that lags. `first` is the {job, request} of a stored job to start from.
// `columns` are those of all tables of the request.
export function useEdits({ request, draft, first, columns }) {
  const [stored, setStored] = useStored(sessionStorage, STORED_AS);
  const keyOf = ({ path }) => JSON.stringify(first?.job ?? path[0] ?? null);
  const own = stored?.find((each) => each.key === keyOf(request));
  const edits = current(own ?? first, { request, draft, first, columns });
  const without = (...keys) => (stored ?? []).filter((each) => !keys.includes(each.key));
  function save(next) {
    const key = keyOf(next.request);
    setStored([{ ...next, key }, ...without(key, keyOf(request))].slice(0, KEPT));
  }
  const store = (changes) => save({ ...edits, columns, lostModel: false, ...changes });
  // The next draft is to replace these keys, even if they have been edited.
  function redraft(keys) {
    const earlier = edits ? { ...edits, columns } : (own ?? first);
    if (earlier) save({ ...earlier, redrafted: [...(earlier.redrafted ?? []), ...keys] });
  }
  // A job that was not drafted here takes the draft of its own files as the base of later merges.
  useEffect(() => {
    if ((own || first) && edits?.base && !own?.base) store({});
  }, [edits?.base]);
  const isEdited = edits && (edits.isTyped || !isSame(edits.job, first?.job ?? edits.base));
  return { edits, isEdited, store, redraft, forget: () => setStored(without(keyOf(request))) };
}

function current(earlier, { request, draft, first, columns }) {
  if (earlier?.isYaml) return earlier;
  // An upload may replace a file, and the same request then has another draft.
  const hasNewDraft = draft && earlier?.base && !isSame(earlier.base, draft.job);
  if (earlier && !earlier.redrafted && !hasNewDraft && isSame(earlier.request, request)) {
    return { ...earlier, base: earlier.base ?? draft?.job };
  }
  if (!draft) return isSame(first?.request, request) ? first : null;
  const fresh = { job: draft.job, base: draft.job, request, text: draft.text };
  if (!earlier) return fresh;
  const { job: merged, lostModel } = mergeJobs(
    earlier.base,
    earlier.job,
    draft.job,
    earlier.redrafted,
  );
  const lost = (before = [], now) =>
    before.filter((one) => !now.some((other) => isSame(one, other)));
  const job = withoutRemoved(
    merged,
    lost(earlier.request.path, request.path),
    lost(earlier.columns, columns),
  );
  // A draft is named after its files. A stored job is still to train the same model.
  if (first) job.name = earlier.job.name;
  return { ...fresh, job, lostModel, text: isSame(job, draft.job) ? draft.text : null };
}
