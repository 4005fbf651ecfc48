// From data to a job. The address holds the sources, the roles, and any stored job to start from.

import { ApiError, call, get, SLOW_SECONDS } from "../core/api.js";
import { useRemote } from "../core/remote.js";
import { change, changed, go, href, objectIn, route, settle } from "../core/router.js";
import { html, useEffect } from "../core/view.js";
import { uploadCount } from "../parts/files.js";
import { convertJob } from "../parts/job_file.js";
import { Card, Loaded, PageHead, Prose } from "../parts/layout.js";
import { JobEditor } from "./editor.js";
import { useEdits } from "./edits.js";
import { Goal, goalOf, isComplete, LABEL_KEYS, readGoal } from "./goal.js";
import { isSame } from "./merge.js";
import { SampleRows, useSample } from "./sample.js";
import { columnOf, labelOf } from "./sections.js";
import { readSources, sourceKey, SourcePicker } from "./sources.js";

const NO_ROLES = { goal: null, user: null, item: null, label: null };
const ROLE_KEYS = [...LABEL_KEYS, "user", "item", "time", "order", "basket", "event", "weight"];
const NO_QUERY = new URLSearchParams();

export function TrainPage({ query }) {
  const named = Object.fromEntries(
    ["job", "model", "version", "schedule"].map((name) => [name, query.get(name)]),
  );
  const isStored = named.job || named.schedule || (named.model && named.version);
  const remote = useRemote(isStored ? named : null, () => loadOrigin(named), { once: true });
  if (!isStored) return html`<${PageHead} title="Train a model" /><${Steps} query=${query} />`;
  return html`
    <${PageHead} title=${named.schedule ? "Change the scheduled job" : "Train again"}
      above=${remote.data && `From the job file of ${remote.data.name}`}>
      <a class="button" href=${href(["train"])}>Start from files</a>
    <//>
    <${Loaded} remote=${remote}>${(origin) => html`
      <${Steps} query=${query} origin=${{ ...origin, address: href(["train"], named) }} />`}
    <//>`;
}

// {job, name}, and for a failed job its `failure`, or for a schedule the `schedule`.
async function loadOrigin({ job: id, model, version, schedule: scheduled }) {
  if (scheduled) {
    const schedule = await get(["models", scheduled, "schedule"]);
    return { job: schedule.job, name: `the schedule of ${scheduled}`, schedule };
  }
  if (!id) {
    const job = await get(["models", model, "versions", version, "job-file"]);
    return { job, name: `version ${version} of ${model}` };
  }
  const { error, field } = await get(["jobs", id]);
  const failure = error && new ApiError(error, 422, field);
  return { job: await get(["jobs", id, "job-file"]), name: `job ${id}`, failure };
}

const requestOf = (query, job) => ({ ...readSources(query, job), ...readGoal(query, job) });

// The draft's job is put in the form that stored jobs and YAML have, so that they can be compared.
async function loadDraft({ goal: _, ...body }) {
  const draft = await call("POST", ["drafts"], { body, seconds: SLOW_SECONDS });
  return { ...draft, job: (await convertJob({ job: draft.job })).job };
}

// Returns whether the address lists the sources table by table, with the log first. Until it does,
// it is rewritten. That replaces an archive by its tables, so that each can be removed or moved.
function useArrangedSources(query, sources, tables, isStored) {
  const log = (!query.has("log") && tables?.find((table) => table.likeliest_log)) || tables?.[0];
  const keysOf = (table) => table.paths.map(sourceKey);
  const path = tables && [...new Set([log, ...tables].flatMap(keysOf))];
  const isArranged = !tables || isStored || isSame(path, sources.path.map(sourceKey));
  useEffect(() => {
    if (isArranged) return;
    settle(changed({ path, log: query.get("log") ?? "found", ...(log !== tables[0] && NO_ROLES) }));
  }, [tables]);
  return isArranged;
}

function keysNaming(job, renamed) {
  const columnFor = (key) => (LABEL_KEYS.includes(key) ? labelOf(job) : columnOf(job[key]));
  return ROLE_KEYS.filter((key) => Object.hasOwn(renamed, columnFor(key)));
}

function Steps({ query, origin }) {
  const sources = readSources(query, origin?.job);
  const request = requestOf(query, origin?.job);
  const first = origin && { job: origin.job, request: requestOf(NO_QUERY, origin.job) };
  const sample = useSample(sources);
  const tables = sample.data?.tables;
  const columns = [...new Set(tables?.flatMap((table) => table.columns))];
  const isArranged = useArrangedSources(query, sources, tables, Boolean(origin));
  const canDraft = tables && isArranged && isComplete(request);
  const draftKey = [request, uploadCount.use()];
  const draft = useRemote(canDraft ? draftKey : null, () => loadDraft(request), { once: true });
  const editing = useEdits({ request, draft: draft.data, first, columns });
  const { edits } = editing;

  function choose(path, isLogChosen) {
    const log = isLogChosen || query.get("log") === "chosen" ? "chosen" : null;
    // The roles name the log's columns, so another log has them guessed again. A stored job keeps
    // its roles, because its new log is usually a newer export.
    const isNewLog = !origin && path[0] !== sourceKey(sources.path[0] ?? "");
    change({ path, log, empty: origin && !path.length ? 1 : null, ...(isNewLog && NO_ROLES) });
  }
  // If the YAML names other sources, the first two steps must show those.
  function leaveYaml(job) {
    const own = readSources(NO_QUERY, job);
    if (isSame(own, readSources(NO_QUERY, edits.job))) return editing.store({ isYaml: false, job });
    const path = own.path.map(sourceKey);
    const headers = JSON.stringify(own.columns);
    change({
      path,
      headers,
      log: "chosen",
      empty: path.length ? null : 1,
      ...NO_ROLES,
      ...goalOf(job),
    });
    const moved = requestOf(route.get().query, origin?.job);
    return editing.store({ isYaml: false, job, request: moved, base: null, columns: [] });
  }
  function reset() {
    editing.forget();
    if (origin) go(origin.address);
  }
  function setHeader(table, value, renamed) {
    const headers = objectIn(query, "headers");
    table.paths.forEach((path) => (headers[path] = value));
    // The roles follow a column that is renamed. When all names change, they are guessed again.
    const shown = Object.entries(edits ? goalOf(edits.job) : readGoal(query, origin?.job));
    const followed = shown.map(([key, name]) => [key, (key !== "goal" && renamed?.[name]) || name]);
    const roles = renamed ? Object.fromEntries(followed) : { ...NO_ROLES, goal: "guess" };
    const isLog = table === tables[0];
    if (isLog) editing.redraft(renamed && edits ? keysNaming(edits.job, renamed) : ROLE_KEYS);
    change({ headers: JSON.stringify(headers), ...(isLog && roles) });
  }
  // A stored job can be edited even when its data cannot be drafted from.
  const hasGoal = tables && !(edits && draft.error);
  return html`
    ${
      !edits?.isYaml &&
      html`
      <${Card} key="data" title="1. Choose the data"
        about="A log of purchases, views or ratings, and any tables of items or users.">
        <${SourcePicker} sources=${sources.path} tables=${tables} onChoose=${choose} />
        ${
          sources.path.length > 0 &&
          html`
          <${Loaded} remote=${sample} doing="Reading">${() =>
            tables.map(
              (table) => html`
              <${SampleRows} table=${table} onHeader=${(...given) => setHeader(table, ...given)} />`,
            )}
          <//>`
        }
      <//>
      ${
        hasGoal &&
        html`
        <${Card} key="goal" title="2. Say what to learn">
          <${Goal} job=${edits?.job} asked=${request} error=${draft.error} columns=${columns}
            onChoose=${editing.redraft} />
        <//>`
      }`
    }
    ${
      (edits || (canDraft && !draft.error)) &&
      html`
      <${Card} key="job" title="3. Check the job">
        ${
          edits &&
          draft.error &&
          html`
          <p class="faint">
            There are no suggestions for this data. <${Prose} text=${draft.error.message} />
          </p>`
        }
        ${
          edits
            ? html`
            <${JobEditor} key=${JSON.stringify(edits.request)} editing=${editing} origin=${origin}
              draft=${draft.data} tables=${tables ?? []} hasGoal=${hasGoal} onReset=${reset}
              onLeaveYaml=${leaveYaml} />`
            : html`<${Loaded} remote=${draft} doing="Drafting" />`
        }
      <//>`
    }`;
}
