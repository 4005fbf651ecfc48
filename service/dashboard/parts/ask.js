// The question before a change, and the confirmation after it. Both float above the page, in view.

import { reloadAll } from "../core/remote.js";
import { route } from "../core/router.js";
import { html, shared, useEffect, useLayoutEffect, useRef } from "../core/view.js";
import { useAction } from "./form.js";
import { Notice, Problem, Prose } from "./layout.js";

const TOAST_SECONDS = 6;
const question = shared(null);
const toast = shared(null);

// `run` is fixed when the question is put, so no poll can change what the answer acts on.
// {title, text, warnings, button, isRisky, run, done, onFieldError}: `done` is said once `run` has succeeded.
// A form gives `onFieldError`, to show an error that names a field there and not here.
export const ask = (asked) => question.set(asked);

export const say = (text) => toast.set({ text });

export function Overlays() {
  const asked = question.use();
  const said = toast.use();
  useEffect(() => () => question.set(null), [route.use()]);
  useEffect(() => {
    const timer = said && setTimeout(() => toast.set(null), TOAST_SECONDS * 1000);
    return () => clearTimeout(timer);
  }, [said]);
  return html`
    ${asked && html`<${Dialog} ...${asked} />`}
    <div class="toast" role="status">${said?.text}</div>`;
}

function Dialog({ title, text, warnings = [], button, isRisky, run, done, onFieldError }) {
  const dialog = useRef();
  useLayoutEffect(() => dialog.current.showModal(), []);
  const close = () => dialog.current?.close();
  const [confirm, { isBusy, error }] = useAction(async () => {
    try {
      await run();
      if (done) say(done);
    } catch (failure) {
      if (!(onFieldError && failure.field)) throw failure;
      onFieldError(failure);
    } finally {
      reloadAll();
    }
    close();
  });
  // The second click of a double click may land here, where the dialog has just opened.
  const click = (event) => event.detail < 2 && confirm();
  return html`
    <dialog ref=${dialog} aria-label=${title} onClose=${() => question.set(null)}
      onCancel=${(event) => isBusy && event.preventDefault()}>
      <h2>${title}</h2>
      <p>${text}</p>
      ${warnings.map((each) => html`<${Notice} kind="warm"><${Prose} text=${each} /><//>`)}
      <${Problem} error=${error} />
      <div class="row buttons">
        <button key="back" autofocus disabled=${isBusy} onClick=${close}>
          ${error ? "Close" : "Not now"}
        </button>
        ${
          !error &&
          html`
          <button key="confirm" class=${isRisky ? "risky" : "primary"} disabled=${isBusy}
            onClick=${click}>${isBusy ? "Working…" : button}</button>`
        }
      </div>
    </dialog>`;
}
