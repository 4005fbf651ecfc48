// One job: its progress, what it made, its curves and its log.

import { call, get } from "../core/api.js";
import { duration, moment, percent } from "../core/format.js";
import { useRemote, useSummary } from "../core/remote.js";
import { href } from "../core/router.js";
import { KINDS, PROMOTE } from "../core/terms.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../core/view.js";
import { requireUnmoved } from "../models/changes.js";
import { HeldNotice } from "../models/held.js";
import { verdictSentence } from "../models/scores.js";
import { ask } from "../parts/ask.js";
import { Curves } from "../parts/curves.js";
import { JobFile } from "../parts/job_file.js";
import { Card, Facts, Loaded, Notes, Notice, PageHead, Prose } from "../parts/layout.js";
import { Evaluation } from "./evaluation.js";
import { isUnfinished, progressText, StateBadge } from "./state.js";

export function JobPage({ id }) {
  const [isFinal, setFinal] = useState(false); // any other state may still change
  const remote = useRemote(id, () => get(["jobs", id]), { every: isFinal ? null : 1 });
  useEffect(() => setFinal(remote.data?.state === "succeeded"), [remote.data?.state]);
  return html`<${Loaded} remote=${remote}>${(job) => html`<${Job} job=${job} />`}<//>`;
}

function Job({ job }) {
  const isTraining = job.kind === "train";
  const file = useRemote(isTraining ? job.id : null, () => get(["jobs", job.id, "job-file"])).data;
  const task = file?.task ?? Object.values(file?.labels ?? {})[0]?.task;
  const { curve, cache_hit_rate: cacheHitRate } = job.progress;
  const isNote = (note) => note && !job.result?.held.includes(note);
  const facts = [
    ["Kind", KINDS[job.kind]],
    ["Submitted", moment(job.created)],
    ["Ended", job.ended && moment(job.ended)],
    ["Ran for", job.seconds > 0 && duration(job.seconds)],
    ["If it succeeds, its version", job.kind !== "evaluate" && !job.result && PROMOTE[job.promote]],
    ["Cache hits", cacheHitRate != null && percent(cacheHitRate)],
  ];
  return html`
    <${PageHead} title="${KINDS[job.kind]} of ${job.name}"
      badges=${html`<${StateBadge} job=${job} />`}
      above=${html`<a href=${href(["jobs"])}>Jobs</a> / <span class="id">${job.id}</span>`}>
      <${Actions} job=${job} />
    <//>
    <${Card}>
      ${isUnfinished(job) && html`<${Progress} job=${job} />`}
      ${job.error && html`<${Notice} kind="bad"><${Prose} text=${job.error} /><//>`}
      ${job.result && html`<${Made} result=${job.result} />`}
      <${Facts} facts=${facts} />
      <${Notes} notes=${[job.note, ...(job.result?.notes ?? [])].filter(isNote)} />
      ${file && html`<${JobFile} job=${file} />`}
    <//>
    ${job.evaluation && html`<${Evaluation} key="evaluation" evaluation=${job.evaluation} />`}
    ${
      curve.length > 0 &&
      html`
      <${Card} key="curves" title="Curves"><${Curves} curve=${curve} task=${task} /><//>`
    }
    <${Log} key="log" job=${job} />`;
}

function Actions({ job }) {
  const model = useSummary(job.name);
  const named = `job ${job.id} of ${job.name}`;
  const cancel = () =>
    ask({
      title: `Cancel ${named}?`,
      text: "A running job saves a checkpoint first, which may take a moment. You can resume it.",
      button: "Cancel the job",
      isRisky: true,
      run: () => call("POST", ["jobs", job.id, "cancel"]),
      done: "The job is stopping.",
    });
  const replaces =
    model?.live && job.promote !== "never"
      ? ` What it makes may then go live, in place of version ${model.live}.`
      : "";
  const resume = () =>
    ask({
      title: `Resume ${named}?`,
      text: `It goes on from its last checkpoint, if it has one.${replaces}`,
      button: "Resume the job",
      run: async () => {
        if (replaces) await requireUnmoved(model);
        await call("POST", ["jobs", job.id, "resume"]);
      },
    });
  if (isUnfinished(job)) return html`<button key="cancel" onClick=${cancel}>Cancel</button>`;
  return html`
    ${
      job.kind === "train" &&
      html`
      <a class="button ${job.bad_input ? "primary" : ""}" href=${href(["train"], { job: job.id })}>
        Edit and train again
      </a>`
    }
    ${
      job.state !== "succeeded" &&
      html`
      <button key="resume" class=${job.bad_input ? "" : "primary"}
        onClick=${resume}>Resume</button>`
    }`;
}

function Progress({ job }) {
  const { stage, step, steps } = job.progress;
  const isCounted = stage === "training" && steps > 0;
  return html`
    <div class="job-progress">
      <p role="status">${progressText(job)}</p>
      ${
        isCounted
          ? html`<progress key="steps" aria-label="This epoch" max=${steps} value=${step} />`
          : html`<progress key="unknown" aria-label="Progress" />`
      }
    </div>`;
}

function Made({ result }) {
  const { name, version } = result;
  return html`
    <div class="made">
      <p>
        <b>It made version ${version}${result.promoted ? ", which went live" : ""}.</b>
        ${` ${verdictSentence(result.against_baseline.valid, result.task)}`}
      </p>
      ${result.held.length > 0 && html`<${HeldNotice} result=${result} />`}
      <div class="row">
        <a class="button primary" href=${href(["explore", name], { version })}>Try it</a>
        <a class="button" href=${href(["models", name, "versions", version])}>See its report</a>
      </div>
    </div>`;
}

// It follows its end, unless the reader has scrolled up.
function Log({ job }) {
  const options = { stamp: job.state, every: isUnfinished(job) ? 2 : null };
  const remote = useRemote(job.id, () => get(["jobs", job.id, "logs"]), options);
  const box = useRef();
  const isAtEnd = useRef(true);
  useLayoutEffect(() => {
    if (box.current && isAtEnd.current) box.current.scrollTop = box.current.scrollHeight;
  }, [remote.data]);
  const noteScroll = ({ target }) => {
    isAtEnd.current = target.scrollHeight - target.scrollTop - target.clientHeight < 8;
  };
  return html`
    <${Card} title="Log">
      <${Loaded} remote=${remote}>${(text) =>
        text
          ? html`<pre class="log" tabindex="0" ref=${box} onScroll=${noteScroll}>${text}</pre>`
          : html`<p class="faint">The job has written nothing.</p>`}
      <//>
    <//>`;
}
