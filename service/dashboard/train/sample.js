// The first rows of the chosen tables, and what their first row means.

import { call, SLOW_SECONDS } from "../core/api.js";
import { counted } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { html } from "../core/view.js";
import { uploadCount } from "../parts/files.js";
import { Check, SettledInput } from "../parts/form.js";
import { Table } from "../parts/layout.js";

const SHOWN_ROWS = 5;
const SHOWN_COLUMNS = 200;

// `sources` is the body of the request.
export function useSample(sources) {
  const load = () => call("POST", ["samples"], { body: sources, seconds: SLOW_SECONDS });
  const key = [sources, uploadCount.use()];
  return useRemote(sources?.path.length ? key : null, load, { once: true });
}

// `onHeader` gets true, false or the columns' names, and for a renamed column {old: new}.
export function SampleRows({ table, onHeader }) {
  const { name, paths, files, columns, rows, has_header: hasHeader } = table;
  const rename = (place) => (text) => {
    const column = text.trim();
    if (!column || columns.includes(column)) return;
    onHeader(columns.with(place, column), { [columns[place]]: column });
  };
  const heading = (column, place) =>
    hasHeader
      ? column
      : html`<${SettledInput} aria-label="Name of column ${place + 1} of ${name}" value=${column}
          onValue=${rename(place)} />`;
  const cells = (row, key) => ({ key, cells: row.slice(0, SHOWN_COLUMNS) });
  return html`
    <section class="sample" aria-label="Rows of ${name}">
      <h3>
        ${name} <span class="faint">
          ${files > 1 && `${counted(files, "file")}, `}${counted(columns.length, "column")}
        </span>
      </h3>
      ${
        !paths[0].sql &&
        html`
        <${Check} checked=${hasHeader} onValue=${onHeader}>The first row names the columns<//>`
      }
      <${Table} head=${columns.slice(0, SHOWN_COLUMNS).map(heading)}
        rows=${rows.slice(0, SHOWN_ROWS).map(cells)} />
    </section>`;
}
