// A ranking model's score for one row, and each feature's share of it.

import { call } from "../core/api.js";
import { percent, signed } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { objectIn } from "../core/router.js";
import { html, useEffect, useRef } from "../core/view.js";
import { Bars } from "../parts/charts.js";
import { Badge, Card, Facts, Loaded, Notice } from "../parts/layout.js";
import { RequestCode } from "../parts/request.js";
import { RowForm } from "./score_row.js";

const SHOWN_FEATURES = 15;

export function ScoreView({ scene, result }) {
  const { name, version, revision, query } = scene;
  const row = objectIn(query, "row");
  const body = { rows: [row] };
  const request = {
    method: "predict",
    parts: ["models", name, "predict"],
    query: { version },
    body,
  };
  async function load() {
    const predicted = await call("POST", request.parts, request);
    const options = { body, query: { version: predicted.version } };
    return { ...predicted, explained: await call("POST", ["models", name, "explain"], options) };
  }
  const remote = useRemote(query.has("row") ? request : null, load, { stamp: revision });
  // Below a long form, or on a phone, the score would appear out of view.
  const scored = useRef();
  useEffect(() => {
    if (remote.data) scored.current?.scrollIntoView({ block: "nearest" });
  }, [remote.data]);
  const badge = remote.data && html`<${Badge}>version ${remote.data.version}<//>`;
  return html`
    <div class="grid">
      <${RowForm} scene=${scene} result=${result} row=${row} error=${remote.error} />
      ${
        query.has("row") &&
        !remote.error &&
        html`
        <${Card} title="Its score" actions=${badge}>
          <div class="score-anchor" ref=${scored} />
          <${Loaded} remote=${remote}>${(reply) => html`<${Score} ...${{ reply, result, row }} />`}<//>
          <${RequestCode} request=${request} />
        <//>`
      }
    </div>`;
}

function Score({ reply, result, row }) {
  const { scores, outputs = {}, unknown, explained } = reply;
  const text = (score, task) => (task === "binary" ? percent(score) : score.toFixed(3));
  const bars = Object.entries(explained.contributions[0])
    .filter(([, value]) => value !== 0)
    .sort(([, one], [, other]) => Math.abs(other) - Math.abs(one))
    .slice(0, SHOWN_FEATURES)
    .map(([name, value]) => ({
      name,
      value,
      text: signed(value, 3),
      kind: value > 0 ? "good" : "bad",
    }));
  const others = Object.entries(outputs).map(([label, [score]]) => [
    label,
    text(score, result.labels[label]?.task),
  ]);
  const strange = unknown[0].filter((feature) => Object.hasOwn(row, feature));
  const unit = result.task === "binary" ? ", in log-odds" : "";
  return html`
    <p class="score">${text(scores[0], result.task)}</p>
    <${Facts} facts=${[...others, ["With every value missing", text(explained.baseline, result.task)]]} />
    ${
      strange.length > 0 &&
      html`
      <${Notice} kind="warm">
        The model was not trained on the value that you gave for ${strange.join(", ")}.
      <//>`
    }
    ${bars.length > 0 && html`<h3>What moves it${unit}</h3><${Bars} bars=${bars} />`}`;
}
