// A job file to read, as YAML.

import { call } from "../core/api.js";
import { useRemote } from "../core/remote.js";
import { html, useState } from "../core/view.js";
import { Loaded } from "./layout.js";

export const convertJob = (body) => call("POST", ["job-files"], { body });

export function JobFile({ job }) {
  const [isOpen, setOpen] = useState(false);
  const converted = useRemote(isOpen ? job : null, () => convertJob({ job }), { once: true });
  return html`
    <details onToggle=${(event) => setOpen(event.target.open)}>
      <summary>Show the job file</summary>
      <${Loaded} remote=${converted}>${({ text }) => html`<pre>${text}</pre>`}<//>
    </details>`;
}
