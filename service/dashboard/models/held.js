// A version that its job did not make live, and the server's reasons.

import { html } from "../core/view.js";
import { Notice, Prose } from "../parts/layout.js";

// A hold is over once that version or a newer one is live.
export const isHeld = (model, result) =>
  result.held.length > 0 && result.version > (model.live ?? 0);

export function HeldNotice({ result, children }) {
  return html`
    <${Notice} kind="warm">
      <b>Version ${result.version} was held, so its job did not make it live.</b>
      <ul class="reasons">${result.held.map((text) => html`<li><${Prose} text=${text} /></li>`)}</ul>
      ${children}
    <//>`;
}
