// When a model retrains itself.

import { ApiError, call, get, getOrNull, SLOW_SECONDS } from "../core/api.js";
import { moment } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { href } from "../core/router.js";
import { PROMOTE } from "../core/terms.js";
import { html, useState } from "../core/view.js";
import { StateBadge } from "../jobs/state.js";
import { ask } from "../parts/ask.js";
import { Check, FieldRow, Form, SelectField, TextField } from "../parts/form.js";
import { JobFile } from "../parts/job_file.js";
import { Card, Facts, Loaded, Notice, Prose } from "../parts/layout.js";
import { cronOf, DAYS, RHYTHMS, timesOf, timesText } from "./cron.js";
import { HeldNotice } from "./held.js";
import { useJobFile } from "./version.js";

// null where there is none.
const loadSchedule = (name) => getOrNull(["models", name, "schedule"]);

export const useSchedule = (name, every) => useRemote(name, () => loadSchedule(name), { every });

export const TROUBLES = {
  refused: "The scheduled job was refused when it was last due.",
  failed: "The last scheduled job has failed.",
  held: "The last scheduled job made a version that is held.",
};

// What a person has set, and not what changes each time that it runs.
const settingsOf = (schedule) =>
  JSON.stringify([schedule?.cron, schedule?.timezone, schedule?.job]);

// `seen` is undefined for a schedule that cannot be read.
export async function changeSchedule(name, seen, method, body) {
  if (seen !== undefined && settingsOf(await loadSchedule(name)) !== settingsOf(seen)) {
    throw new ApiError(`The schedule of ${name} has changed meanwhile, so nothing was done.`, 409);
  }
  await call(method, ["models", name, "schedule"], { body, seconds: SLOW_SECONDS });
}

export function ScheduleTab({ model }) {
  const remote = useSchedule(model.name, 5);
  const schedule = remote.error?.status === 503 ? undefined : remote.data;
  const remove = () =>
    ask({
      title: `Remove the schedule of ${model.name}?`,
      text: "Jobs that it has queued go on.",
      button: "Remove the schedule",
      isRisky: true,
      run: () => changeSchedule(model.name, schedule, "DELETE"),
      done: "The schedule is removed.",
    });
  // A damaged schedule is fixed by setting it again, so the form comes after an error too.
  const hasForm = schedule !== undefined || remote.error?.status === 503;
  return html`
    <div class="grid">
      <${Card} title="Retraining"
        actions=${schedule && html`<button class="small" onClick=${remove}>Remove</button>`}>
        <${Loaded} remote=${remote}>${() =>
          schedule
            ? html`<${Present} schedule=${schedule} />`
            : html`<p class="faint">${model.name} has no schedule. It trains only when you ask.</p>`}
        <//>
      <//>
      ${
        hasForm &&
        html`
        <${Card} title=${schedule ? "Change the schedule" : "Set a schedule"}>
          <${ScheduleForm} key=${settingsOf(schedule)} model=${model} schedule=${schedule} />
        <//>`
      }
    </div>`;
}

const useJob = (id) => useRemote(id, () => get(["jobs", id]), { every: 5 }).data;

function Present({ schedule }) {
  const { cron, timezone, next, error, job, troubles } = schedule;
  const ended = useJob(schedule.last_ended);
  const last = useJob(schedule.last_job) ?? ended;
  const problem = (trouble, reason) =>
    troubles.includes(trouble) &&
    html`<${Notice} kind="bad"><b>${TROUBLES[trouble]}</b> <${Prose} text=${reason ?? ""} /><//>`;
  return html`
    ${problem("refused", error)} ${problem("failed", ended?.error)}
    ${troubles.includes("held") && ended?.result && html`<${HeldNotice} result=${ended.result} />`}
    <${Facts} facts=${[
      ["When", `${timesText(cron)} (${timezone})`],
      ["Next, in your time", moment(next)],
      ["Each new version", PROMOTE[job.promote ?? "auto"]],
      [
        "Last job",
        last &&
          html`<a href=${href(["jobs", last.id])}>${moment(last.created)}</a> <${StateBadge} job=${last} />`,
      ],
    ]} />
    <a class="button small" href=${href(["train"], { schedule: job.name })}>Change its data or settings</a>
    <${JobFile} job=${job} />`;
}

function ScheduleForm({ model, schedule }) {
  const [given, setGiven] = useState(() => ({
    ...timesOf(schedule?.cron ?? "0 2 * * *"),
    timezone: schedule?.timezone ?? Intl.DateTimeFormat().resolvedOptions().timeZone,
    version: schedule ? null : (model.live ?? model.versions.at(-1)?.version),
    promote: schedule?.job.promote ?? "auto",
  }));
  const [error, setError] = useState(null);
  const bound = (key) => ({
    value: given[key],
    onValue: (value) => setGiven({ ...given, [key]: value }),
  });
  const ofVersion = useJobFile(model.name, given.version).data;
  const base = given.version ? ofVersion : schedule?.job;
  const takesEvents = Boolean(base?.user && base.item);
  const events = takesEvents && (given.events ?? base.data.events);

  function submit() {
    const job = {
      ...base,
      promote: given.promote,
      data: { ...base.data, events: Boolean(events) },
    };
    const body = { cron: cronOf(given), timezone: given.timezone, job };
    setError(null);
    ask({
      title: `Retrain ${model.name} on a schedule?`,
      text:
        `${timesText(body.cron)} (${body.timezone}). ` +
        `Each new version ${PROMOTE[job.promote].toLowerCase()}.`,
      button: "Set the schedule",
      run: () => changeSchedule(model.name, schedule, "PUT", body),
      onFieldError: setError,
      done: "The schedule is set.",
    });
  }

  const versions = model.versions.map(({ version }) => [version, `That of version ${version}`]);
  return html`
    <${Form} onSubmit=${submit} error=${error}
      buttons=${html`<button class="primary" disabled=${!base}>Save</button>`}>
      <div class="fields">
        <${SelectField} label="How often" options=${Object.entries(RHYTHMS)}
          ...${bound("rhythm")} />
        ${
          given.rhythm === "weekly" &&
          html`
          <${SelectField} label="Day" options=${[...DAYS.entries()]} ...${bound("day")} />`
        }
        ${
          ["daily", "weekly"].includes(given.rhythm) &&
          html`
          <${TextField} label="Time" at="cron" type="time" required ...${bound("time")} />`
        }
        ${
          given.rhythm === "cron" &&
          html`
          <${TextField} label="Cron expression" at="cron" required ...${bound("cron")}
            hint="Minute, hour, day, month and weekday." />`
        }
        <${SelectField} label="Time zone" at="timezone" ...${bound("timezone")}
          options=${[...new Set(["UTC", ...Intl.supportedValuesOf("timeZone")])]} />
        <${SelectField} label="Each new version" at="job.promote" ...${bound("promote")}
          options=${Object.entries(PROMOTE)} />
        <${SelectField} label="Job file" blank=${schedule && "The one that is scheduled"}
          options=${versions.reverse()} ...${bound("version")}
          hint="Its files are read again at each run." />
      </div>
      ${
        takesEvents &&
        html`
        <${FieldRow} at="job.data.events">
          <${Check} ...${bound("events")} checked=${events}>Learn from the recorded events too<//>
        <//>`
      }
    <//>`;
}
