import { chart } from "./chart.js";
import { button, count, draw, figure, html, size, table } from "./dom.js";

const mainMetric = (version, model) => Object.entries(version.metrics[model].valid ?? {})[0] ?? ["", null];

// Returns the version on show.
export function drawModels(models, chosen, { choose, act }) {
  const model = models.find(({ name }) => name === chosen.name) ?? models[0];
  const version = model?.versions.find((result) => result.version === (chosen.version ?? model.live)) ?? model?.versions.at(-1);
  const numbers = models.map(({ name, live, versions }) => [name, live, versions.map((result) => result.version)]);
  draw("models", [numbers, model?.name, version?.version], () => {
    if (!model) return html("p", {}, "No models yet. Each finished job adds a version.");
    const route = `models/${model.name}`;
    const versions = [...model.versions].reverse();
    const rows = versions.map((result) => [
      button(`Version ${result.version}`, () => choose({ name: model.name, version: result.version }), { class: "link" }),
      `${mainMetric(result, "served")[0]} ${figure(mainMetric(result, "served")[1])}`,
      size(result.compression.bytes),
      result.created.slice(0, 16).replace("T", " "),
      result.version === model.live
        ? html("span", { class: "state succeeded" }, "live")
        : button("Promote", () => act("PUT", `${route}/live`, { version: result.version })),
    ]);
    return [
      html("div", { class: "bar" },
        html("nav", {}, models.map(({ name }) => button(name, () => choose({ name }), { "aria-pressed": String(name === model.name) }))),
        model.versions.length > 1 && button("Roll back", () => act("POST", `${route}/rollback`))),
      table(["Version", "Validation", "Size", "Made (UTC)", ""], rows, versions.indexOf(version)),
      Object.values(model.damaged).map((reason) => html("p", { class: "error" }, reason)),
    ];
  });
  draw("version", [model?.name, version?.version], () => version && detail(version));
  return version;
}

function trainedHow({ epochs, workers, executor }) {
  const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
  const where = executor === "process" ? "in one process" : `on ${counted(workers, "Ray worker")}`;
  return epochs ? `${counted(epochs, "epoch")} ${where}` : `fitted ${where}`;
}

function dataChecks(checks) {
  if (!checks) return [];
  return [
    ...checks.dropped.map(({ rows, reason }) => `${count(rows)} filtered because ${reason}.`),
    ...checks.joins.map(({ key, rows, matched }) => `Join on '${key}': ${count(matched)} of ${count(rows)} rows match.`),
  ];
}

function detail(version) {
  const { rows, checks, training, tables, notes } = version;
  const shards = (report) => report.shards.map((shard) =>
    html("span", { class: `shard rank${shard.rank % 4}`, title: `${shard.host}: ${count(shard.rows)} × ${shard.columns}, ${size(shard.bytes)}` }, shard.rank));
  return [
    html("h3", {}, `${version.name}: version ${version.version}`),
    html("p", {}, `${version.task}, ${count(rows.train)} training rows, ${trainedHow(training)}`),
    dataChecks(checks).map((line) => html("p", {}, line)),
    tables.length > 0 && table(["Table", "Rows", "Kept", "Bits", "Size", "Sharding", "Ranks"], tables.map((report) =>
      [report.name, count(report.rows), count(report.kept), report.bits, size(report.bytes + report.remap_bytes), `${report.sharding}, ${report.placement}`, shards(report)])),
    tradeOff(version),
    notes.map((note) => html("p", { class: "note" }, note)),
  ];
}

function tradeOff(version) {
  const { trials, bytes, fp32_bytes } = version.compression;
  const [metric, served] = mainMetric(version, "served");
  if (served == null || !version.tables.length) return null;
  const point = (kind, size_, y) => ({ kind, x: Math.log10(size_), y, label: `${kind}: ${size(size_)}, ${metric} ${figure(y)}` });
  const points = [
    ...trials.map((trial) => point(trial.accepted ? "accepted" : "refused", trial.bytes, trial.metric)),
    point("fp32", fp32_bytes, mainMetric(version, "fp32")[1]),
    point("served", bytes, served),
  ];
  const legend = { served: "served", fp32: "fp32 rows", accepted: "tried, within the budget", refused: "tried, past the budget" };
  return html("div", { class: "charts" },
    chart(`Validation ${metric} against size`, points, { xText: (x) => size(10 ** x) }),
    html("ul", { class: "legend" }, Object.entries(legend)
      .filter(([kind]) => points.some((drawn) => drawn.kind === kind))
      .map(([kind, text]) => html("li", { class: kind }, text))));
}
