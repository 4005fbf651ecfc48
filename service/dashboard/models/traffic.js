// The traffic split.

import { ApiError } from "../core/api.js";
import { moment, percent } from "../core/format.js";
import { change } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { FieldRow, Form, useAction } from "../parts/form.js";
import { Badge, Card, Notes } from "../parts/layout.js";
import { endSplit, sharesText, splitTraffic } from "./changes.js";
import { OnlineResults } from "./online.js";

const NEWEST_OFFERED = 8;

export function TrafficTab({ model, query }) {
  const [notes, setNotes] = useState([]);
  const onSplit = (traffic) => {
    setNotes(traffic.notes);
    change({ split: null });
  };
  const { split, live } = model;
  const end = () => endSplit(model);
  let about = "No version is live. Promote one first.";
  if (split) about = `Since ${moment(split.since)}: ${sharesText(split.shares)}.`;
  else if (live)
    about = `Version ${live} answers everyone. Give another a share to test it on real users.`;
  return html`
    <div class="grid">
      <${Card} title="Traffic split" about=${about}
        actions=${split && html`<button class="small" onClick=${end}>End the split</button>`}>
        ${live && html`<${Shares} key=${model.revision} model=${model} onSplit=${onSplit} />`}
        ${split && html`<${Notes} notes=${notes} />`}
      <//>
      <${OnlineResults} model=${model} query=${query} />
    </div>`;
}

function Shares({ model, onSplit }) {
  const now = model.split?.shares ?? { [model.live]: 1 };
  const newest = model.versions.slice(-NEWEST_OFFERED).map(({ version }) => version);
  const offered = [...new Set([...Object.keys(now).map(Number), ...newest])].sort((a, b) => b - a);
  const [typed, setTyped] = useState({});
  const percentNow = (version) => Number((100 * (now[version] ?? 0)).toFixed(4));
  const percentOf = (version) => typed[version] ?? percentNow(version);
  const [submit, { error }] = useAction(() => {
    const given = offered.filter((version) => percentOf(version) > 0);
    const total = given.reduce((sum, version) => sum + Number(percentOf(version)), 0);
    if (Math.abs(total - 100) > 0.05) {
      throw new ApiError(`The shares add up to ${percent(total / 100)}, not 100%.`, 422, "shares");
    }
    if (given.length < 2)
      throw new ApiError("Give a share to two versions or more.", 422, "shares");
    if (offered.every((version) => Number(percentOf(version)) === percentNow(version))) {
      throw new ApiError(
        "The running split has these shares already, so it goes on.",
        422,
        "shares",
      );
    }
    splitTraffic(model, Object.fromEntries(given.map((n) => [n, percentOf(n) / 100])), onSplit);
  });
  if (offered.length < 2) return html`<p>A split needs a second version.</p>`;
  return html`
    <${Form} onSubmit=${submit} error=${error}
      buttons=${html`<button class="primary">${model.split ? "Change the split" : "Split"}</button>`}>
      <${FieldRow} at="shares">
        ${offered.map(
          (version) => html`
          <label class="share" key=${version}>
            <span>Version ${version} ${version === model.live && html`<${Badge} kind="good">live<//>`}</span>
            <input type="number" min="0" max="100" step="any" value=${percentOf(version)}
              aria-label="Share of version ${version}"
              onInput=${(event) => setTyped({ ...typed, [version]: event.target.value })} /> %
          </label>`,
        )}
      <//>
    <//>`;
}
