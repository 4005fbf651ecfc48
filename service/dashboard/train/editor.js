// A job file, to be changed in a form or as YAML, and then trained.

import { useSummaries } from "../core/remote.js";
import { html, useLayoutEffect, useRef, useState } from "../core/view.js";
import { Form, useAction } from "../parts/form.js";
import { convertJob } from "../parts/job_file.js";
import { Notice, Prose } from "../parts/layout.js";
import { JobForm } from "./job_form.js";
import { saveScheduledJob, submitJob } from "./submit.js";

const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

// `editing` comes from `useEdits`. `origin` is the stored job that the page began with, if any.
export function JobEditor({ editing, origin, onReset, onLeaveYaml, ...form }) {
  const models = useSummaries();
  const { edits, isEdited, store, forget } = editing;
  const { failure, schedule } = origin ?? {};
  // With it, a second press after a lost reply queues no second job.
  const [key, setKey] = useState(randomKey);
  const edit = (changes) => {
    store(changes);
    // A failed job's error stays, so that the user can see what to fix.
    if (error && error.message !== failure?.message) setError(null);
    setKey(randomKey());
  };
  const [run, { isBusy, error }, setError] = useAction((work) => work(), failure);
  const jobNow = async () =>
    edits.isYaml ? (await convertJob({ text: edits.text })).job : edits.job;

  const showYaml = async () => {
    edit({ isYaml: true, text: edits.text ?? (await convertJob({ job: edits.job })).text });
  };
  const showForm = async () => onLeaveYaml(await jobNow());

  async function send() {
    const job = await jobNow();
    const model = models.find(({ name }) => name === job.name);
    const sending = { job, model, key, schedule, onSent: forget, onFieldError: setError };
    return schedule ? saveScheduledJob(sending) : submitJob(sending);
  }

  const mode = (name, isYaml, show) => html`
    <button type="button" class="small" aria-pressed=${Boolean(edits.isYaml) === isYaml}
      onClick=${() => Boolean(edits.isYaml) !== isYaml && run(show)}>${name}</button>`;
  const reset = () => {
    onReset();
    setError(null);
  };
  const buttons = html`
    <button class="primary" disabled=${isBusy}>
      ${isBusy ? "Checking…" : schedule ? "Save" : "Train"}
    </button>`;
  return html`
    <div class="row">
      ${mode("Form", false, showForm)} ${mode("YAML", true, showYaml)}
      ${Boolean(isEdited) && html`<button class="small quiet end" onClick=${reset}>Undo my changes</button>`}
    </div>
    ${
      edits.isYaml &&
      html`
      <p class="hint">This text is the whole job. Go back to the form to pick files or columns.</p>`
    }
    ${
      edits.lostModel &&
      html`
      <${Notice} kind="warm">The model and the features were reset, because the goal has changed.<//>`
    }
    <${Form} needsButton onSubmit=${() => run(send)} error=${error} buttons=${buttons}>
      ${
        edits.isYaml
          ? html`<${YamlField} text=${edits.text} error=${error}
              onText=${(text) => edit({ text, isTyped: true })} />`
          : html`
          <${JobForm} job=${edits.job} ...${form} onJob=${(job) => edit({ job, text: null })} />`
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
      ${
        error &&
        html`
        <p class="field-error" role="alert">
          ${error.field && line != null && `Line ${line + 1}, `}<${Prose} text=${error.message} />
        </p>`
      }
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
  // A role may be written as a section, with its column on the next line.
  return /:\s*$/.test(lines[place]) && /^\s+column:/.test(lines[place + 1]) ? place + 1 : place;
}
