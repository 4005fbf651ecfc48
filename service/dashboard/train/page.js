// From files to a queued job. The address has the files and the roles, or the job to start from.

import { ApiError, call, get, SLOW_SECONDS } from "../core/api.js";
import { useRemote } from "../core/remote.js";
import { change, href } from "../core/router.js";
import { html } from "../core/view.js";
import { Card, Loaded, PageHead } from "../parts/layout.js";
import { JobEditor } from "./editor.js";
import { FilePicker } from "./files.js";
import { Goal, readGoal } from "./goal.js";
import { columnsOf, SampleRows, useSample } from "./sample.js";

export function TrainPage({ query }) {
  const job = query.get("job");
  const model = query.get("model");
  const version = query.get("version");
  if (job) return html`<${FromJobFile} source=${["jobs", job]} name="job ${job}" />`;
  if (model && version) {
    const source = ["models", model, "versions", version];
    return html`<${FromJobFile} source=${source} name="version ${version} of ${model}" />`;
  }
  return html`<${FromFiles} query=${query} />`;
}

function FromFiles({ query }) {
  const path = query.getAll("path");
  const sample = useSample(path);
  const goal = readGoal(query);
  const body = sample.data && goal.isComplete ? { path, ...goal.roles } : null;
  const load = () => call("POST", ["drafts"], { body, seconds: SLOW_SECONDS });
  const draft = useRemote(body, load, { once: true });
  const columns = columnsOf(sample.data);
  // Roles are columns of the log, so another log has them guessed anew.
  const noRoles = { goal: null, user: null, item: null, label: null };
  const choose = (paths) => change({ path: paths, ...(paths[0] !== path[0] && noRoles) });
  return html`
    <${PageHead} title="Train a model" />
    <${Card} title="1. Choose the data"
      about="First the log of purchases, views or ratings. Then any tables of items or users.">
      <${FilePicker} chosen=${path} tables=${sample.data?.tables} onChoose=${choose} />
      ${path.length > 0 && html`
        <${Loaded} remote=${sample}
          doing="Reading">${(data) => html`<${SampleRows} ...${data} />`}<//>`}
    <//>
    ${sample.data && html`
      <${Card} key="goal" title="2. Say what to learn">
        <${Goal} goal=${goal} draft=${draft} columns=${columns} />
      <//>`}
    ${body && !draft.error && html`
      <${Card} key="job" title="3. Check the job">
        <${Loaded} remote=${draft} doing="Drafting">${(drafted) => html`
          <${JobEditor} key=${JSON.stringify(body)} source=${body} draft=${drafted}
            columns=${columns} />`}
        <//>
      <//>`}`;
}

// An error about the data has no field, but may name in backticks the key that would mend it.
function errorOf(job) {
  if (!job?.error) return null;
  return new ApiError(job.error, 422, job.field ?? job.error.match(/`([\w.]+)`/)?.[1]);
}

// `source` is the route of a job or of a version.
function FromJobFile({ source, name }) {
  const load = async () => ({
    job: await get([...source, "job-file"]),
    ended: source[0] === "jobs" ? await get(source) : null,
  });
  const remote = useRemote(source, load, { once: true });
  const data = remote.data?.job.data;
  // Files that the job gives column names to would not be read here as it reads them.
  const tables = data ? [{ ...data, path: data.train }, ...(data.joins ?? [])] : [];
  const sample = useSample(
    tables.filter((table) => !table.columns).flatMap(({ path }) => path ?? []),
  );
  const columns = [...tables.flatMap((table) => table.columns ?? []), ...columnsOf(sample.data)];
  return html`
    <${PageHead} title="Train again" above="From the job file of ${name}">
      <a class="button" href=${href(["train"])}>Start from files</a>
    <//>
    <${Card} title="Check the job">
      <${Loaded} remote=${remote}>${({ job, ended }) => html`
        <${JobEditor} key=${source.join("/")} source=${source} draft=${{ job }}
          failure=${errorOf(ended)} columns=${columns} />`}
      <//>
    <//>
    ${sample.data && html`<${Card} title="The data"><${SampleRows} ...${sample.data} /><//>`}`;
}
