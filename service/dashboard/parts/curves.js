// A training run's curves, for its job and for its version.

import { figure } from "../core/format.js";
import { MAIN_METRICS, metricName } from "../core/terms.js";
import { html } from "../core/view.js";
import { Chart } from "./charts.js";
import { epochAxis } from "./ticks.js";

export function Curves({ curve, task }) {
  const chart = (title, key, kind) => {
    const points = curve
      .filter((point) => point[key] != null)
      .map((point) => ({
        x: point.epoch,
        y: point[key],
        text: `Epoch ${Number(point.epoch.toFixed(2))}: ${figure(point[key])}`,
      }));
    const series = [{ kind, points, hasLine: true, hasDots: points.length <= 40 }];
    return (
      points.length > 0 &&
      html`
      <${Chart} title=${title} xName="Epoch" xAxis=${epochAxis} series=${series} />`
    );
  };
  const metric = metricName(MAIN_METRICS[task] ?? "metric");
  return html`
    <div class="grid">
      ${chart("Training loss", "loss", "warm")}
      ${chart(`Validation ${metric} of the network`, "metric", "accent")}
    </div>`;
}
