// A job file's sections, which the form replaces and never changes in place.

// With these keys changed. One that is set to null is left out.
export function changedKeys(section, changes) {
  const entries = Object.entries({ ...section, ...changes });
  return Object.fromEntries(entries.filter(([, value]) => value != null));
}

// A key that names a column may be that name alone, or a section with more beside it.
export const columnOf = (value) => value?.column ?? value;

// The column of the label, or of the first of several labels.
export const labelOf = (job) => columnOf(job.label ?? Object.values(job.labels ?? {})[0]);
