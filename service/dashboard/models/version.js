// A version's report.

import { get } from "../core/api.js";
import { capitalized, count, counted, moment, percent, size } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { change, go, href } from "../core/router.js";
import { TASKS } from "../core/terms.js";
import { html } from "../core/view.js";
import { Curves } from "../parts/curves.js";
import { SelectField } from "../parts/form.js";
import { JobFile } from "../parts/job_file.js";
import { Badge, Card, Facts, Notes, Notice } from "../parts/layout.js";
import { deleteVersion, promote } from "./changes.js";
import { Compression } from "./compression.js";
import { HeldNotice } from "./held.js";
import { Baselines, Calibration, Importance, Replay, Sources } from "./quality.js";
import { partsOf, servedBytes, verdictSentence } from "./scores.js";

export function LiveOrPromote({ model, version }) {
  const share = model.split?.shares[version];
  return html`
    ${share != null && html`<${Badge} kind="accent">${percent(share)}<//> `}
    ${
      version === model.live
        ? html`<${Badge} kind="good">live<//>`
        : html`<button class="small" onClick=${() => promote(model, version)}>Promote</button>`
    }`;
}

export function useJobFile(name, version) {
  const parts = ["models", name, "versions", version, "job-file"];
  return useRemote(version ? parts : null, () => get(parts));
}

export function trainedHow(training) {
  const { epochs, best_epoch: best, workers, executor, curve } = training;
  const where = executor === "process" ? "in one process" : `on ${counted(workers, "Ray worker")}`;
  const refit = curve.some((point) => point.refit) ? " and a refit," : "";
  return epochs
    ? `${counted(epochs, "epoch")} (best: ${best})${refit} ${where}`
    : `Fitted ${where}`;
}

export function VersionReport({ model, number, query }) {
  const result = model.versions.find(({ version }) => String(version) === number);
  if (!result) {
    const reason = model.damaged[number] ?? `${model.name} has no version ${number}.`;
    return html`<${Notice} kind="bad">${reason}<//>`;
  }
  const labels = Object.keys(result.labels);
  const label = labels.find((name) => name === query.get("label")) ?? labels[0];
  const report = result.labels[label] ?? result;
  const parts = partsOf(report);
  const part = parts.find((name) => name === query.get("part")) ?? parts[0];
  return html`
    <${Overview} model=${model} result=${result} />
    ${
      labels.length > 1 &&
      html`
      <div class="toolbar">
        <${SelectField} label="Label" options=${labels} value=${label}
          onValue=${(value) => change({ label: value })} />
      </div>`
    }
    <div class="grid">
      ${part && html`<${Baselines} report=${report} part=${part} />`}
      ${result.replay[part] && html`<${Replay} result=${result} part=${part} />`}
      ${result.sources.length > 0 && html`<${Sources} result=${result} />`}
      ${report.importance.length > 0 && html`<${Importance} report=${report} />`}
      ${report.reliability[part]?.length > 0 && html`<${Calibration} report=${report} part=${part} />`}
      ${result.tables.length > 0 && html`<${Compression} result=${result} />`}
      <${Data} result=${result} />
      ${
        result.training.curve.length > 0 &&
        html`
        <${Card} wide title="Curves">
          <${Curves} curve=${result.training.curve} task=${result.task} />
        <//>`
      }
    </div>`;
}

function Overview({ model, result }) {
  const { name, version, parent } = result;
  const file = useJobFile(name, version).data;
  const isServed = version === model.live || model.split?.shares[version] != null;
  const remove = () => deleteVersion(model, version, () => go(href(["models"])));
  const actions = html`
    <${LiveOrPromote} model=${model} version=${version} />
    <a class="button small" href=${href(["explore", name], { version })}>Try it</a>
    <a class="button small" href=${href(["train"], { model: name, version })}>Train again</a>
    ${!isServed && html`<button class="small" onClick=${remove}>Delete</button>`}`;
  return html`
    <${Card} title="Version ${version}" actions=${actions}>
      <${Facts} facts=${[
        ["What it does", TASKS[result.task]],
        result.job.startsWith("copy-")
          ? ["Copied", moment(result.created)]
          : ["Made", html`<a href=${href(["jobs", result.job])}>${moment(result.created)}</a>`],
        [
          "From",
          parent &&
            html`
          <a href=${href(["models", name, "versions", parent])}>Version ${parent}</a>`,
        ],
        ["Training", trainedHow(result.training)],
        ["Size", size(servedBytes(result))],
      ]} />
      ${result.held.length > 0 && version !== model.live && html`<${HeldNotice} result=${result} />`}
      ${
        result.against_live &&
        html`
        <p>Against the version that was live. ${verdictSentence(result.against_live, result.task)}</p>`
      }
      <${Notes} notes=${result.notes.filter((note) => !result.held.includes(note))} />
      ${file && html`<${JobFile} job=${file} />`}
    <//>`;
}

function Data({ result }) {
  const { rows, checks, features } = result;
  const names = {
    train: "Training",
    valid: "Validation",
    test: "Test",
    filtered: "Filtered",
    bad: "Bad",
  };
  const counts = Object.entries(names).map(([key, name]) => [
    `${name} rows`,
    rows[key] > 0 && count(rows[key]),
  ]);
  const dropped = ({ rows: number, reason }) =>
    `${counted(number, "row")} left out because ${reason}.`;
  const joined = ({ key, match_rate: rate }) =>
    `The join on ${key}: ${rate == null ? "no row has a key" : `${percent(rate)} of the rows match`}.`;
  const lines = [...(checks?.dropped.map(dropped) ?? []), ...(checks?.joins.map(joined) ?? [])];
  return html`
    <${Card} title="Data">
      <${Facts} facts=${counts} />
      ${lines.map((line) => html`<p>${capitalized(line)}</p>`)}
      <h3>Features</h3>
      <div class="row">
        ${Object.entries(features).map(
          ([name, type]) => html`
          <span class="chip">${name} <span class="faint">${type}</span></span>`,
        )}
      </div>
    <//>`;
}
