// Forms, whose errors appear at the field that the server names.

import { capitalized } from "../core/format.js";
import { createContext, html, useContext, useEffect, useRef, useState } from "../core/view.js";
import { Prose } from "./layout.js";

export const FormError = createContext(null);
let fieldCount = 0;

// Returns [run, {isBusy, error}, setError]. A second `run` during the first does nothing.
export function useAction(work, firstError = null) {
  const [state, setState] = useState({ error: firstError });
  const isRunning = useRef(false);
  async function run(...given) {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ isBusy: true });
    try {
      await work(...given);
      setState({});
    } catch (error) {
      setState({ error });
    }
    isRunning.current = false;
  }
  return [run, state, (error) => setState({ error })];
}

// An error that no field claims is shown above the `buttons`. The style sheet sees to that.
// With `needsButton`, Enter only leaves a field.
export function Form({ onSubmit, error, buttons, needsButton, children }) {
  const form = useRef();
  const isRetried = error?.status === 0; // each retry would pull the page back to it
  useEffect(() => {
    if (!error) return;
    const shown = form.current.querySelector(".field-error, .form-error");
    shown
      .closest(".field")
      ?.querySelector("input, select, textarea")
      ?.focus({ preventScroll: true });
    shown.scrollIntoView({ block: "center" });
  }, [isRetried || error]);
  const submit = (event) => {
    event.preventDefault();
    onSubmit?.();
  };
  const press = (event) => {
    if (!(needsButton && event.key === "Enter" && event.target.matches("input"))) return;
    event.preventDefault();
    event.target.blur();
  };
  return html`
    <form ref=${form} onSubmit=${submit} onKeyDown=${press}>
      <${FormError.Provider} value=${error}>${children}<//>
      ${error && html`<p class="form-error" role="alert"><${Prose} text=${error.message} /></p>`}
      ${buttons && html`<div class="row buttons">${buttons}</div>`}
    </form>`;
}

// The form's error, if its field is one of these keys or lies below one.
function useErrorAt(keys) {
  const error = useContext(FormError);
  const field = error?.field ?? "";
  const isAt = (key) => field === key || [".", "["].some((mark) => field.startsWith(key + mark));
  return [keys ?? []].flat().some(isAt) ? error : null;
}

function Message({ id, hint, error }) {
  if (!error)
    return hint && html`<p id=${id} class="hint"><${Prose} text=${capitalized(hint)} /></p>`;
  // A whole message may start with a file's name, whose case must stay.
  const text = error.reason === error.message ? error.message : capitalized(error.reason);
  return html`<p id=${id} class="field-error" role="alert"><${Prose} text=${text} /></p>`;
}

// One control. `at` is its key in the request, and the child is called with its attributes.
export function Field({ label, at, hint, children }) {
  const [id] = useState(() => `field-${++fieldCount}`);
  const error = useErrorAt(at);
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      ${children({ id, "aria-invalid": Boolean(error), "aria-describedby": `${id}-message` })}
      <${Message} id="${id}-message" hint=${hint} error=${error} />
    </div>`;
}

// Several controls that make one key of the request, and have labels of their own.
export function FieldRow({ at, hint, children }) {
  return html`
    <div class="field">
      <div class="row">${children}</div>
      <${Message} hint=${hint} error=${useErrorAt(at)} />
    </div>`;
}

export function TextField({ label, at, hint, value, onValue, ...more }) {
  return html`
    <${Field} label=${label} at=${at} hint=${hint}>${(attributes) => html`
      <input ...${attributes} ...${more} value=${value ?? ""}
        onInput=${(event) => onValue(event.target.value)} />`}
    <//>`;
}

export function SelectField({ label, at, hint, ...select }) {
  return html`
    <${Field} label=${label} at=${at} hint=${hint}>${(attributes) => html`
      <${Select} ...${attributes} ...${select} />`}
    <//>`;
}

// `options` are texts, or pairs of a value and its text. `blank` is the text for no value.
export function Select({ options, blank, value, onValue, ...more }) {
  const chosen = String(value ?? "");
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (blank) pairs.unshift(["", blank]);
  if (!pairs.some(([each]) => String(each) === chosen)) pairs.push([chosen, chosen]);
  return html`
    <select ...${more} value=${chosen} onChange=${(event) => onValue(event.target.value || null)}>
      ${pairs.map(([each, text]) => html`<option key=${each} value=${String(each)}>${text}</option>`)}
    </select>`;
}

export function Check({ type = "checkbox", checked, onValue, children, ...more }) {
  return html`
    <label class="check">
      <input type=${type} ...${more} checked=${Boolean(checked)}
        onChange=${(event) => onValue(event.target.checked)} />
      <span>${children}</span>
    </label>`;
}

// It hands on its text at Enter or when it is left, where each value costs a request.
export function SettledInput({ value, onValue, ...more }) {
  const [typed, setTyped] = useState(null);
  const settle = (event) => {
    onValue(event.target.value);
    setTyped(null);
  };
  return html`
    <input ...${more} value=${typed ?? value ?? ""}
      onInput=${(event) => setTyped(event.target.value)} onChange=${settle} />`;
}

// Of a field that takes several, such as "view; purchase".
export const typedValues = (text) => text.split(";").map((each) => each.trim()).filter(Boolean);

// For a `Select`, the newest first.
export const versionOptions = (numbers) => numbers.map((n) => [n, `Version ${n}`]).reverse();
