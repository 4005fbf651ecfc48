// Carries a user's edits over to a new draft of the job, by a three-way merge.
//
// `base` is the draft that was edited, `ours` is the edited job, and `theirs` is the new draft.

import { changedKeys, labelOf } from "./sections.js";
import { sourceKey } from "./sources.js";

const SECTIONS = ["", "data", "features"];
// The file picker decides these, even where the user has edited them.
const FROM_THE_FILES = ["data.train", "data.columns"];
// These suit a recommender or a model with a label, but never both.
const OF_ONE_KIND = ["model", "event", "list", "position"];

export const joinKey = ({ path }) => String([path].flat().map(sourceKey));
const IDENTITIES = { "data.joins": joinKey, "data.filter": JSON.stringify };

const isObject = (value) => typeof value === "object" && value !== null;
const keysOf = (...sections) => [...new Set(sections.flatMap((each) => Object.keys(each ?? {})))];

export const isSame = (one, other) =>
  isObject(one) && isObject(other)
    ? keysOf(one, other).every((key) => isSame(one[key], other[key]))
    : one === other;

// `redrafted` lists the keys for which the user has asked the new draft, such as `label`.
export function mergeJobs(base, ours, theirs, redrafted = []) {
  const theirValues = (keys) => Object.fromEntries(keys.map((key) => [key, theirs[key]]));
  const merged = mergeValues(base ?? assumedBase(ours, theirs), ours, theirs, "");
  let job = changedKeys(merged, theirValues(redrafted));
  const hasOtherKind = (job.task === "retrieval") !== (ours.task === "retrieval");
  if (hasOtherKind)
    job = changedKeys(job, { ...theirValues(OF_ONE_KIND), features: theirs.features });
  const features = job.features && changedKeys(job.features, { [labelOf(job) ?? ""]: null });
  return {
    job: changedKeys(job, { features: job.model?.type === "linear" ? null : features }),
    lostModel: hasOtherKind && Boolean(ours.model),
  };
}

// Returns the job without the joins, filters and features that need these sources or columns.
export function withoutRemoved(job, sources, columns) {
  const isRemoved = (source) => sources.some((each) => isSame(each, source));
  const data = changedKeys(job.data, {
    joins: job.data.joins?.filter(({ path }) => !path.every(isRemoved)),
    filter: job.data.filter?.filter(({ column }) => !columns.includes(column)),
  });
  const features = Object.entries(job.features ?? {}).filter(([name]) => !columns.includes(name));
  return changedKeys(job, { data, features: job.features && Object.fromEntries(features) });
}

// A stored job has no draft if its files are gone. The merge then changes only its sources.
function assumedBase(ours, theirs) {
  const drafted = (join) => theirs.data.joins?.find((each) => joinKey(each) === joinKey(join));
  const joins = ours.data.joins?.map((join) => drafted(join) ?? join);
  return { ...theirs, data: { ...theirs.data, train: ours.data.train, joins } };
}

function mergeValues(base, ours, theirs, key) {
  if (isSame(ours, base)) return theirs;
  if (isSame(theirs, base)) return ours;
  if (FROM_THE_FILES.includes(key)) return theirs;
  if (Object.hasOwn(IDENTITIES, key)) return mergeLists(base, ours, theirs, IDENTITIES[key]);
  if (SECTIONS.includes(key)) {
    const inner = (name) =>
      mergeValues(base?.[name], ours?.[name], theirs?.[name], key ? `${key}.${name}` : name);
    return changedKeys(Object.fromEntries(keysOf(theirs, ours).map((name) => [name, inner(name)])));
  }
  // A feature that the new draft lacks has left with its file.
  return key.startsWith("features.") && !theirs ? undefined : ours;
}

function mergeLists(base = [], ours = [], theirs = [], identity) {
  const twin = (list, member) => list.find((each) => identity(each) === identity(member));
  const kept = theirs.map((member) => {
    const [edited, drafted] = [twin(ours, member), twin(base, member)];
    // An edited join is out of date once its table's columns have other names.
    const isRenamed = edited && !isSame(drafted?.columns, member.columns);
    return isRenamed || isSame(edited, drafted) ? member : edited;
  });
  const added = ours.filter((member) => !twin(base, member) && !twin(theirs, member));
  return [...kept.filter(Boolean), ...added];
}
