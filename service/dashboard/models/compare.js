// Two versions side by side.

import { count, figure, moment, size } from "../core/format.js";
import { change, href } from "../core/router.js";
import { MAIN_METRICS, metricName, PARTS } from "../core/terms.js";
import { html } from "../core/view.js";
import { measured } from "../parts/charts.js";
import { SelectField, versionOptions } from "../parts/form.js";
import { Card, Empty, Notice, Table } from "../parts/layout.js";
import { Evaluate } from "./evaluate.js";
import { baselineVerdict, partsOf, servedBytes, standardError } from "./scores.js";
import { LiveOrPromote, trainedHow, useJobFile } from "./version.js";

export function Comparison({ model, query }) {
  const { name, versions, live } = model;
  const numbers = versions.map(({ version }) => version);
  // A version that the address names is never replaced by another, even if it is gone.
  const [askedA, askedB] = ["a", "b"].map((key) => Number(query.get(key)) || null);
  const others = numbers.filter((number) => number !== askedB);
  const a = askedA ?? (others.includes(live) ? live : others[0]);
  const b = askedB ?? numbers.findLast((number) => number !== a);
  if (!a || !b) {
    const again = href(["train"], { model: name, version: numbers[0] });
    return html`
      <${Card}>
        <${Empty} title="There is no second version to compare">
          <a class="button" href=${again}>Train another</a>
        <//>
      <//>
      <${Evaluate} name=${name} versions=${numbers} />`;
  }
  const pair = [a, b].map((number) => versions.find(({ version }) => version === number));
  const missing = [a, b].find((number) => !numbers.includes(number));
  let problem = a === b && "Choose two different versions.";
  if (missing)
    problem =
      model.damaged[missing] ?? `${name} has no version ${missing}. It may have been deleted.`;
  const options = versionOptions(numbers);
  const lists = href(["explore", name], { version: a, against: b });
  return html`
    <div class="toolbar">
      <${SelectField} label="Compare" options=${options} value=${a}
        onValue=${(value) => change({ a: value, b })} />
      <${SelectField} label="With" options=${options} value=${b}
        onValue=${(value) => change({ a, b: value })} />
      ${
        !problem &&
        pair.every(({ user, item }) => user && item) &&
        html`
        <a class="button" href=${lists}>Compare their lists</a>`
      }
    </div>
    ${
      problem
        ? html`<${Notice} kind="warm">${problem}<//>`
        : html`
        <${Card} title="Side by side"
          about="Each was measured on its own job's rows, so only later data can say which is better.">
          <div class="side-by-side">
            <${Table} head=${["", `Version ${a}`, `Version ${b}`]} rows=${figureRows(model, pair)} />
          </div>
        <//>
        <${Differences} name=${name} a=${a} b=${b} />
        <${Evaluate} name=${name} versions=${[a, b]} />`
    }`;
}

// The rows of one label. `reports` has each version's, or null where a version lacks the label.
function labelRows(label, reports) {
  const row = (name, cell) => {
    const title = label ? `${label}: ${name}` : name;
    return {
      key: title,
      cells: [title, ...reports.map((report) => (report ? cell(report) : figure(null)))],
    };
  };
  const known = reports.filter(Boolean);
  const metricRow = (part, metric) =>
    row(`${PARTS[part]} ${metricName(metric)}`, (report) => {
      const isMain = metric === MAIN_METRICS[report.task];
      const error = isMain ? standardError(report, "served", part) : null;
      return measured(report.metrics.served[part]?.[metric], error, figure).text;
    });
  const metricRows = [...new Set(known.flatMap(partsOf))].flatMap((part) => {
    const metrics = known.flatMap((report) => Object.keys(report.metrics.served[part] ?? {}));
    return [...new Set(metrics)].map((metric) => metricRow(part, metric));
  });
  return [...metricRows, row("Against the best baseline", baselineVerdict)];
}

function figureRows(model, pair) {
  const row = (name, cell) => ({ key: name, cells: [name, ...pair.map(cell)] });
  const labels = [...new Set(pair.flatMap((result) => Object.keys(result.labels)))];
  const unlabelled = pair.map((result) => (Object.keys(result.labels).length ? null : result));
  return [
    row("Traffic", ({ version }) => html`<${LiveOrPromote} model=${model} version=${version} />`),
    ...(unlabelled.some(Boolean) ? labelRows(null, unlabelled) : []),
    ...labels.flatMap((label) =>
      labelRows(
        label,
        pair.map((result) => result.labels[label]),
      ),
    ),
    row("Size", (result) => size(servedBytes(result))),
    row("Training rows", (result) => count(result.rows.train)),
    row("Training", (result) => trainedHow(result.training)),
    row("Made", (result) => moment(result.created)),
  ];
}

// Pairs of a dotted key and its value as text.
function leaves(value, key) {
  const isSection = typeof value === "object" && value !== null && !Array.isArray(value);
  if (!isSection) return [[key, typeof value === "string" ? value : JSON.stringify(value)]];
  return Object.entries(value).flatMap(([name, each]) =>
    leaves(each, key ? `${key}.${name}` : name),
  );
}

const breakable = (key) => key.split(/(?=\.)/).map((part) => html`<wbr />${part}`);

function Differences({ name, a, b }) {
  const files = [useJobFile(name, a).data, useJobFile(name, b).data];
  if (!files.every(Boolean)) return null;
  const settings = files.map((file) => new Map(leaves(file)));
  const keys = [...new Set(settings.flatMap((each) => [...each.keys()]))];
  const rows = keys
    .filter((key) => settings[0].get(key) !== settings[1].get(key))
    .map((key) => ({
      key,
      cells: [breakable(key), ...settings.map((each) => each.get(key) ?? "–")],
    }));
  return html`
    <${Card} title="How their job files differ">
      ${
        rows.length
          ? html`
          <div class="side-by-side">
            <${Table} head=${["Key", `Version ${a}`, `Version ${b}`]} rows=${rows} />
          </div>`
          : html`<p class="faint">They are the same.</p>`
      }
    <//>`;
}
