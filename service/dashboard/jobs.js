import { chart } from "./chart.js";
import { button, draw, html, table } from "./dom.js";

function status({ state, progress, result }) {
  if (result) return `version ${result.version}`;
  if (state !== "running") return "";
  if (progress.stage !== "training" || !progress.steps) return progress.stage;
  return [`epoch ${progress.epoch} `, html("progress", { max: progress.steps, value: progress.step })];
}

export function drawJobs(jobs, chosenId, { choose, act }) {
  const job = jobs.find(({ id }) => id === chosenId) ?? jobs[0];
  draw("jobs", [jobs.map(({ id, state, progress }) => [id, state, progress.stage, progress.step]), job?.id], () => {
    if (!job) return html("p", {}, "No jobs yet. Start one with ", html("code", {}, "shardrec train job.yaml"), ".");
    const rows = jobs.map((listed) => [
      button(listed.id, () => choose(listed.id), { class: "link" }),
      listed.name,
      html("span", { class: `state ${listed.state}` }, listed.state),
      status(listed),
    ]);
    return table(["Job", "Model", "State", "Progress"], rows, jobs.indexOf(job));
  });
  draw("job", job ? [job.id, job.state, job.progress.curve, job.progress.cache_hit_rate] : null, () => job && detail(job, act));
}

function detail({ id, name, state, error, note, progress }, act) {
  const curve = (key) => progress.curve.filter((p) => p[key] != null).map((p) => ({ x: p.epoch, y: p[key] }));
  return [
    html("div", { class: "bar" }, html("h3", {}, `${name}: job ${id}`),
      ["queued", "running"].includes(state) && button("Cancel", () => act("POST", `jobs/${id}/cancel`)),
      ["failed", "cancelled"].includes(state) && button("Resume", () => act("POST", `jobs/${id}/resume`))),
    error && html("p", { class: "error" }, error),
    note && html("p", { class: "note" }, note),
    progress.cache_hit_rate != null && html("p", {}, `UVM cache hits: ${(100 * progress.cache_hit_rate).toFixed(1)}%`),
    html("div", { class: "charts" },
      chart("Training loss by epoch", curve("loss"), { line: true, dots: false }),
      chart("Validation metric by epoch", curve("metric"), { line: true })),
  ];
}
