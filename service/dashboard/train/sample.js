// The first rows of the chosen tables.

import { call, SLOW_SECONDS } from "../core/api.js";
import { counted } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { html, shared } from "../core/view.js";
import { Table } from "../parts/layout.js";

const SHOWN_ROWS = 5;
const SHOWN_COLUMNS = 200;

// An upload may replace a file that has been sampled.
export const uploadCount = shared(0);

export function useSample(path) {
  const load = () => call("POST", ["samples"], { body: { path }, seconds: SLOW_SECONDS });
  const key = [path, uploadCount.use()];
  return useRemote(path.length ? key : null, load, { once: true });
}

export const columnsOf = (sample) => [...new Set(sample?.tables.flatMap(({ columns }) => columns))];

export function SampleRows({ tables }) {
  return tables.map(
    ({ name, files, columns, rows }) => html`
    <div class="sample" key=${name}>
      <h3>
        ${name} <span class="faint">
          ${files > 1 && `${counted(files, "file")}, `}${counted(columns.length, "column")}
        </span>
      </h3>
      <${Table} head=${columns.slice(0, SHOWN_COLUMNS)}
        rows=${rows.slice(0, SHOWN_ROWS).map((row, key) => ({ key, cells: row.slice(0, SHOWN_COLUMNS) }))} />
    </div>`,
  );
}
