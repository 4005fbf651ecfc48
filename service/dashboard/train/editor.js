// A job file, to be changed in a form or as YAML, and then trained.

import { call, SLOW_SECONDS } from "../core/api.js";
import { useSummaries } from "../core/remote.js";
import { go, href } from "../core/router.js";
import { html, useLayoutEffect, useRef, useState } from "../core/view.js";
import { requireUnmoved } from "../models/changes.js";
import { ask } from "../parts/ask.js";
import { Form, useAction } from "../parts/form.js";
import { convertJob } from "../parts/job_file.js";
import { Prose } from "../parts/layout.js";
import { useEdits } from "./edits.js";
import { JobForm } from "./job_form.js";

const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

// `draft` is {job}, and from a drafter also {text, remarks, decisions}. `source` says what it was
// made from. Edits outlive a reload.
export function JobEditor({ source, draft, columns, failure }) {
  const models = useSummaries();
  const { edits, isEdited, store, forget } = useEdits(source, draft);
  // With it, a second press after a lost reply queues no second job.
  const [key, setKey] = useState(randomKey);
  const edit = (changes) => {
    store(changes);
    // A failed job's error stays, to be mended by.
    if (error && error.message !== failure?.message) setError(null);
    setKey(randomKey());
  };
  const [run, { isBusy, error }, setError] = useAction((work) => work(), failure);
  const jobNow = async () =>
    edits.isYaml ? (await convertJob({ text: edits.text })).job : edits.job;

  const showYaml = async () => {
    edit({ isYaml: true, text: edits.text ?? (await convertJob({ job: edits.job })).text });
  };
  const showForm = async () => edit({ isYaml: false, job: await jobNow() });

  async function train() {
    const job = await jobNow();
    async function submit() {
      const options = { body: job, headers: { "Idempotency-Key": key }, seconds: SLOW_SECONDS };
      const { id } = await call("POST", ["jobs"], options);
      forget();
      go(href(["jobs", id]));
    }
    const model = models.find(({ name }) => name === job.name);
    if (!model?.live || job.promote === "never") return submit();
    const condition = { always: "", if_better: " if it is better" }[job.promote] ?? " unless it is held";
    return ask({
      title: `Train a new version of ${job.name}?`,
      text: `It will go live in place of version ${model.live}${condition}, unless users are split.`,
      button: `Train ${job.name}`,
      run: () => requireUnmoved(model).then(submit),
      onFieldError: setError,
    });
  }

  const mode = (name, isYaml, show) => html`
    <button type="button" class="small" aria-pressed=${edits.isYaml === isYaml}
      onClick=${() => edits.isYaml !== isYaml && run(show)}>${name}</button>`;
  const reset = () => {
    forget();
    setError(null);
  };
  const buttons = html`
    <button class="primary" disabled=${isBusy}>${isBusy ? "Checking…" : "Train"}</button>`;
  return html`
    <div class="row">
      ${mode("Form", false, showForm)} ${mode("YAML", true, showYaml)}
      ${isEdited && html`<button class="small quiet end" onClick=${reset}>Undo my changes</button>`}
    </div>
    <${Form} needsButton onSubmit=${() => run(train)} error=${error} buttons=${buttons}>
      ${
        edits.isYaml
          ? html`<${YamlField} text=${edits.text} error=${error} onText=${(text) => edit({ text })} />`
          : html`
          <${JobForm} job=${edits.job} draft=${draft} columns=${columns}
            onJob=${(job) => edit({ job, text: null })} />`
      }
    <//>`;
}

function YamlField({ text, error, onText }) {
  const area = useRef();
  const [line, setLine] = useState(null);
  useLayoutEffect(() => {
    const lines = text.split("\n");
    const place = error ? lineAtFault(lines, error) : null;
    setLine(place);
    if (place == null) return;
    const start = lines.slice(0, place).reduce((sum, each) => sum + each.length + 1, 0);
    area.current.setSelectionRange(start, start + (lines[place]?.length ?? 0));
  }, [error]);
  return html`
    <div class="field">
      <textarea ref=${area} aria-label="Job file" aria-invalid=${Boolean(error)} spellcheck=${false}
        autocapitalize="off" wrap="off" rows=${Math.min(24, text.split("\n").length + 2)}
        value=${text}
        onInput=${(event) => onText(event.target.value)} />
      ${error && html`
        <p class="field-error" role="alert">
          ${error.field && line != null && `Line ${line + 1}, `}<${Prose} text=${error.message} />
        </p>`}
    </div>`;
}

// From 0: the line that a syntax error names, or that of the deepest key of the field to be found.
function lineAtFault(lines, { field, message }) {
  if (!field) {
    const named = message.match(/^The job file, line (\d+)/);
    return named && Number(named[1]) - 1;
  }
  const [section, ...keys] = field.replaceAll(/\[\d+\]/g, "").split(".");
  let place = lines.findIndex((line) => line.startsWith(`${section}:`));
  if (place < 0) return null;
  const next = lines.findIndex((line, number) => number > place && /^[^\s#-]/.test(line));
  const end = next < 0 ? lines.length : next;
  for (const key of keys) {
    const hasKey = (line) => line.split("#")[0].replaceAll(/["']/g, "").includes(`${key}:`);
    place += Math.max(0, lines.slice(place, end).findIndex(hasKey));
  }
  return place;
}
