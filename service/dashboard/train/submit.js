// Sends an edited job: to the queue, or back to its schedule.

import { call, get, SLOW_SECONDS } from "../core/api.js";
import { go, href } from "../core/router.js";
import { requireUnmoved } from "../models/changes.js";
import { changeSchedule } from "../models/schedule.js";
import { ask } from "../parts/ask.js";
import { labelOf } from "./sections.js";
import { sourceText } from "./sources.js";

function purposeOf(job) {
  if (job.task === "retrieval") return `recommends ${job.item} to each ${job.user}`;
  const task = job.task ?? Object.values(job.labels)[0].task;
  return `predicts ${task === "binary" ? "a yes or a no from" : "the value of"} ${labelOf(job)}`;
}

const logOf = (job) => [job.data.train ?? []].flat().map(sourceText).slice(0, 3).join(", ");

// A job with a live model's name may be meant as another model.
async function warningsFor(job, { name, live }) {
  const old = await get(["models", name, "versions", live, "job-file"]).catch(() => null);
  if (old && purposeOf(old) !== purposeOf(job)) {
    return [
      `Version ${live} ${purposeOf(old)}. The new version ${purposeOf(job)}, so the calls that ` +
        "your application makes may fail or mean something else. To keep both, use another name.",
    ];
  }
  const hasOtherLog = old && logOf(old) && logOf(job) && logOf(old) !== logOf(job);
  return hasOtherLog
    ? [`Version ${live} was trained on ${logOf(old)}, and not on ${logOf(job)}.`]
    : [];
}

// `model` is the summary of the model that has the job's name, if there is one.
export async function submitJob({ job, model, key, onSent, onFieldError }) {
  async function submit() {
    const options = { body: job, headers: { "Idempotency-Key": key }, seconds: SLOW_SECONDS };
    const { id } = await call("POST", ["jobs"], options);
    onSent();
    go(href(["jobs", id]));
  }
  if (!model?.live || job.promote === "never") return submit();
  const condition =
    { always: "", if_better: " if it is better" }[job.promote] ?? " unless it is held";
  const warnings = await warningsFor(job, model);
  return ask({
    title: `Train a new version of ${job.name}?`,
    text: model.split
      ? "It will not go live while the traffic split is running."
      : `It will go live in place of version ${model.live}${condition}.`,
    warnings,
    isRisky: warnings.length > 0,
    button: `Train ${job.name}`,
    run: () => requireUnmoved(model).then(submit),
    onFieldError,
  });
}

export async function saveScheduledJob({ job, model, schedule, onSent, onFieldError }) {
  const {
    cron,
    timezone,
    job: { name },
  } = schedule;
  async function save() {
    await changeSchedule(name, schedule, "PUT", { cron, timezone, job });
    onSent();
    go(href(["models", name, "schedule"]));
  }
  return ask({
    title: `Change the scheduled job of ${name}?`,
    text: "Its next run will use this job file.",
    warnings: model?.live ? await warningsFor(job, model) : [],
    button: "Change the job",
    run: save,
    done: "The schedule is changed.",
    onFieldError: (error) => onFieldError(error.below("job")),
  });
}
