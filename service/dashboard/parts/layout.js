// What every page is made of.

import { capitalized } from "../core/format.js";
import { html, useEffect, useErrorBoundary } from "../core/view.js";

export function PageHead({ title, above, badges, children }) {
  useEffect(() => {
    document.title = `${title} · shardrec`;
  }, [title]);
  return html`
    <div class="page-head">
      <div>
        ${above && html`<div class="above">${above}</div>`}
        <div class="row"><h1>${title}</h1>${badges}</div>
      </div>
      <div class="row">${children}</div>
    </div>`;
}

// What cannot be drawn takes only its own place with it.
export function Guarded({ children }) {
  const [error] = useErrorBoundary((caught) => console.error(caught));
  return error ? html`<${Notice} kind="bad">This cannot be shown: ${error.message}<//>` : children;
}

export function Card({ title, about, actions, wide, children }) {
  return html`
    <section class="card ${wide ? "wide" : ""}" aria-label=${title}>
      ${
        title &&
        html`
        <div class="card-head"><h2>${title}</h2><div class="row">${actions}</div></div>`
      }
      ${about && html`<p class="faint about">${about}</p>`}
      <${Guarded}>${children}<//>
    </section>`;
}

export const Badge = ({ kind = "", children }) =>
  html`<span class="badge ${kind}">${children}</span>`;

export const Notice = ({ kind = "", children }) =>
  html`<div class="notice ${kind}" role=${kind === "bad" ? "alert" : "note"}>${children}</div>`;

// A sentence of the server's, which puts keys between backticks.
export const Prose = ({ text }) =>
  text.split(/`([^`]*)`/).map((piece, place) => (place % 2 ? html`<code>${piece}</code>` : piece));

// A revision is the page's own business, and no field that its reader knows.
const sentenceOf = (error) =>
  error.field === "revision" ? capitalized(error.reason) : error.message;

export const Problem = ({ error }) =>
  error && html`<${Notice} kind="bad"><${Prose} text=${sentenceOf(error)} /><//>`;

export const Notes = ({ notes }) =>
  notes.length > 0 &&
  html`
  <ul class="notes" aria-label="Notes">
    ${notes.map((note) => html`<li><${Prose} text=${note} /></li>`)}
  </ul>`;

// Calls its child with the data of `useRemote`. Data outlasts an outage, which the shell reports.
export function Loaded({ remote, doing = "Loading", children }) {
  const { data, error } = remote;
  if (error && (error.status !== 0 || data === undefined))
    return html`<${Problem} error=${error} />`;
  return data === undefined ? html`<p class="loading" role="status">${doing}…</p>` : children(data);
}

export function Tabs({ label, tabs }) {
  return html`
    <nav class="tabs" aria-label=${label}>
      ${tabs.map(
        ({ text, href, isCurrent }) => html`
        <a href=${href} aria-current=${isCurrent ? "page" : null}>${text}</a>`,
      )}
    </nav>`;
}

// `facts` are pairs of a name and a value. Those without a value are left out.
export function Facts({ facts }) {
  return html`
    <dl class="facts">
      ${facts
        .filter(([, value]) => value != null && value !== false)
        .map(
          ([name, value]) => html`
        <div><dt>${name}</dt><dd>${value}</dd></div>`,
        )}
    </dl>`;
}

// `rows` are {key, cells}. On a narrow screen a table scrolls, or with `stacks` its rows wrap.
export function Table({ head, rows, stacks }) {
  return html`
    <div class="table ${stacks ? "stacks" : ""}">
      <table>
        <thead><tr>${head.map((name) => html`<th scope="col">${name}</th>`)}</tr></thead>
        <tbody>
          ${rows.map(
            ({ key, cells }) => html`
            <tr key=${key}>
              ${cells.map((cell, place) => html`<td data-name=${stacks && head[place]}>${cell}</td>`)}
            </tr>`,
          )}
        </tbody>
      </table>
    </div>`;
}

export function Empty({ title, children }) {
  return html`<div class="empty"><h2>${title}</h2>${children}</div>`;
}
