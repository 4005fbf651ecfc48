// A training run's curves, for its job and for its version.

import { figure } from "../core/format.js";
import { MAIN_METRICS, metricName } from "../core/terms.js";
import { html } from "../core/view.js";
import { Chart } from "./charts.js";
import { epochAxis } from "./ticks.js";

export function Curves({ curve, task }) {
  const chart = (title, key, kind) => {
    const seriesOf = (name, isRefit) => {
      const points = curve
        .filter((point) => point[key] != null && Boolean(point.refit) === isRefit)
        .map(({ epoch, [key]: y }) => ({
          x: epoch,
          y,
          text: `${isRefit ? "Refit" : `Epoch ${Number(epoch.toFixed(2))}`}: ${figure(y)}`,
        }));
      return {
        name,
        kind: isRefit ? "plain" : kind,
        points,
        hasLine: true,
        hasDots: points.length <= 40,
      };
    };
    const series = [seriesOf("Epochs", false), seriesOf("Refit, with the validation rows", true)];
    return (
      series.some(({ points }) => points.length) &&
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
