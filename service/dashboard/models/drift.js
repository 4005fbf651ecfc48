// How far the rows that a model scores have moved from its training rows.

import { get, SLOW_SECONDS } from "../core/api.js";
import { figure } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { html } from "../core/view.js";
import { Bars } from "../parts/charts.js";
import { Card, Facts, Loaded, Notice } from "../parts/layout.js";

const SHOWN_FEATURES = 30;

export function DriftTab({ model }) {
  const load = () => get(["models", model.name, "drift"], {}, { seconds: SLOW_SECONDS });
  const remote = useRemote([model.name, model.live], load, { every: 10 });
  return html`
    <${Card} title="Drift"
      about="The rows that one server process has lately scored with predict, against the training rows.">
      <${Loaded} remote=${remote}>${(drift) => html`<${Drift} ...${drift} />`}<//>
    <//>`;
}

function Drift({ version, features, drifted, score, ...means }) {
  const bars = Object.entries(features)
    .sort(([, one], [, other]) => other - one)
    .slice(0, SHOWN_FEATURES)
    .map(([name, value]) => ({
      name,
      value,
      text: value.toFixed(2),
      kind: drifted.includes(name) ? "bad" : "plain",
    }));
  if (score == null && !bars.length) {
    return html`<p>Version ${version} has not scored enough rows yet. Figures appear after 200.</p>`;
  }
  return html`
    ${drifted.length > 0 && html`<${Notice} kind="warm">These have changed a lot: ${drifted.join(", ")}.<//>`}
    <${Facts} facts=${[
      ["Version", version],
      ["PSI of the scores", score?.toFixed(2)],
      ["Mean score lately", figure(means.mean_score)],
      ["Mean score in validation", figure(means.expected_mean_score)],
    ]} />
    <h3>The features with the highest population stability index (PSI)</h3>
    <p class="hint">Under 0.1 is usual, and over 0.25 is a large change.</p>
    <${Bars} bars=${bars} reach=${0.25} />`;
}
