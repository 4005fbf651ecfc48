// The form of the row that is scored.

import { ApiError, call, get, SLOW_SECONDS } from "../core/api.js";
import { change } from "../core/router.js";
import { html, useEffect, useRef, useState } from "../core/view.js";
import { say } from "../parts/ask.js";
import { Form, TextField, useAction } from "../parts/form.js";
import { Card } from "../parts/layout.js";
import { readSources } from "../train/sources.js";
import { titleOf, useItems } from "./catalogue.js";
import { ItemSearch, UserSearch } from "./search.js";

const SAMPLES = 10;
const LONGEST_CELL = 200; // of a sample

// Rows to try: known users with popular items, or else the first rows of the training files.
async function loadSamples({ name, version, job, catalogue }) {
  if (catalogue) {
    const { users } = await get(["models", name, "users"], { limit: SAMPLES, version });
    const { sample } = catalogue;
    return users.map(({ id }, place) => ({
      [job.user]: id,
      [job.item]: sample[place % sample.length].id,
    }));
  }
  const body = readSources(new URLSearchParams(), { data: { ...job.data, joins: [] } });
  try {
    const [{ columns, rows }] = (await call("POST", ["samples"], { body, seconds: SLOW_SECONDS }))
      .tables;
    const missing = job.data.format?.missing ?? [];
    const isCut = (cell) => cell?.length >= LONGEST_CELL && cell.endsWith("...");
    if (rows.flat().some(isCut)) say("Long values cannot be sampled, and are left blank.");
    const valueOf = (cell) => (isCut(cell) || missing.includes(cell?.trim()) ? null : cell?.trim());
    return rows.map((row) =>
      Object.fromEntries(columns.map((name, place) => [name, valueOf(row[place])])),
    );
  } catch (error) {
    throw new ApiError(
      `No sample can be read from the training files. ${error.reason}`,
      error.status,
    );
  }
}

export function RowForm({ scene, result, row, error }) {
  const { job, catalogue, query } = scene;
  const [typed, setTyped] = useState(row);
  useEffect(() => setTyped(row), [query.get("row")]);
  // A count or a cross is worked out from other columns, so a request cannot give it.
  const features = Object.entries(result.features).filter(
    ([, type]) => !["count", "cross"].includes(type),
  );
  function score(values) {
    const given = features.map(([name]) => [name, values[name]]).filter(([, value]) => value);
    change({ row: JSON.stringify(Object.fromEntries(given)) });
  }
  const samples = useRef({ turn: 0 }).current;
  const [trySample, sampling] = useAction(async () => {
    samples.rows ??= await loadSamples(scene);
    score(samples.rows[samples.turn++ % samples.rows.length] ?? {});
  });
  const id = typed[job.item];
  const item = useItems(scene, catalogue ? [id] : []).data?.get(id);
  const set = (name) => (value) => setTyped({ ...typed, [name]: value });
  const hints = { [job.item]: item && titleOf(item, catalogue) };
  const zoneOf = (name) => job.features?.[name]?.timezone ?? "UTC";
  const field = ([name, type]) => html`
    <${TextField} key=${name} label=${name} at="rows[0].${name}" placeholder=${type}
      hint=${type === "time" ? `In ${zoneOf(name)}, unless it has an offset.` : hints[name]}
      value=${typed[name]} onValue=${set(name)} />`;
  const sampleButton = html`
    <button class="small" disabled=${sampling.isBusy} onClick=${trySample}>Try a sample row</button>`;
  return html`
    <${Card} title="A row" actions=${sampleButton}
      about="A value that you leave blank comes from a side table, or counts as missing.">
      ${
        catalogue &&
        html`
        <div class="searches">
          <${UserSearch} scene=${scene} onPick=${set(job.user)} />
          <${ItemSearch} scene=${scene} label="Find an item" onPick=${set(job.item)} />
        </div>`
      }
      <${Form} onSubmit=${() => score(typed)} error=${sampling.error ?? error}
        buttons=${html`<button class="primary">Score</button>`}>
        <div class="fields narrow">${features.map(field)}</div>
      <//>
    <//>`;
}
