// How far a job has come, for the list and for its own page.

import { capitalized } from "../core/format.js";
import { html } from "../core/view.js";
import { Badge } from "../parts/layout.js";

export const STATES = {
  queued: "",
  running: "accent",
  succeeded: "good",
  failed: "bad",
  cancelled: "warm",
};

export const isUnfinished = (job) => ["queued", "running"].includes(job.state);

export const StateBadge = ({ job }) => html`<${Badge} kind=${STATES[job.state]}>${job.state}<//>`;

export function progressText({ state, progress }) {
  if (state === "queued") return "Waiting for its turn";
  if (progress.stage !== "training" || !progress.steps) return capitalized(progress.stage);
  const pass = progress.refit ? "refit" : `epoch ${progress.epoch}`;
  return `Training: ${pass}, step ${progress.step} of ${progress.steps}`;
}
