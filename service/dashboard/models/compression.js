// What compression has saved and cost, and a version's tables.

import { count, signed, size } from "../core/format.js";
import { isLowerBetter, MAIN_METRICS, metricName } from "../core/terms.js";
import { html } from "../core/view.js";
import { Chart } from "../parts/charts.js";
import { Card, Table } from "../parts/layout.js";
import { bytesAxis } from "../parts/ticks.js";
import { mainValue, servedBytes } from "./scores.js";

export function Compression({ result }) {
  const { trials, bytes, fp32_bytes: fullBytes, perfect_saves: saves } = result.compression;
  const metric = metricName(MAIN_METRICS[result.task]);
  const served = mainValue(result, "served", "valid");
  const full = mainValue(result, "fp32", "valid");
  const isMeasured = served != null && full != null;
  const dots = (name, kind, pairs) => ({
    name,
    kind,
    hasDots: true,
    points: pairs.map(([x, y]) => ({ x, y, text: `${size(x)}, ${signed(y)}` })),
  });
  const tried = (accepted) =>
    trials
      .filter((trial) => trial.accepted === accepted)
      .map(({ bytes: tried, drop }) => [
        tried,
        isLowerBetter(MAIN_METRICS[result.task]) ? drop : -drop,
      ]);
  const series = [
    dots("Tried, within the budget", "good", tried(true)),
    dots("Tried, past the budget", "bad", tried(false)),
    dots("Before compression", "plain", [[fullBytes, 0]]),
    dots("This version", "accent", [[bytes, served - full]]),
  ];
  const parts = Object.entries(result.served_bytes).map(([name, part]) => `${name} ${size(part)}`);
  const cost = isMeasured ? `, for a change of ${signed(served - full)} in ${metric}` : "";
  return html`
    <${Card} title="Size against accuracy"
      about="${size(bytes)} with its id maps, from ${size(fullBytes)} of full-precision rows${cost}.">
      ${isMeasured && html`
        <${Chart} title="Change in validation ${metric}" xName="Size" xAxis=${bytesAxis}
          series=${series} />`}
      ${result.sources.length > 0 && trials.length > 0 && html`
        <p class="hint">The trials measure the network alone, and this version the whole blend.</p>`}
      ${parts.length > 0 && html`
        <p class="hint">Serving reads ${size(servedBytes(result))} in all: ${parts.join(", ")}.</p>`}
      ${saves > 0 && html`
        <p class="hint"><code>export.remap: perfect</code> would save ${size(saves)} of that.</p>`}
      <details>
        <summary>Show the tables</summary>
        <${Table} head=${["Table", "Rows", "Kept", "Bits", "Size", "Sharding", "Workers"]}
          rows=${result.tables.map(tableRow)} />
      </details>
    <//>`;
}

function tableRow({ name, rows, kept, bits, bytes, remap_bytes: remapBytes, ...table }) {
  const shards = table.shards.map((shard) => {
    const about = `${shard.host}: ${count(shard.rows)} × ${shard.columns}, ${size(shard.bytes)}`;
    return html`<span class="chip shard" title=${about}>${shard.rank}</span>`;
  });
  const layout = `${table.sharding}, ${table.placement}`;
  const { narrowed } = table;
  const form = narrowed?.shared ? "shared rows" : `${narrowed?.columns} columns`;
  const narrow = narrowed && ` (${count(kept - narrowed.whole_rows)} in ${form})`;
  const keptText = `${count(kept)}${narrow ?? ""}`;
  const cells = [name, count(rows), keptText, bits, size(bytes + remapBytes), layout, shards];
  return { key: name, cells };
}
