// The request behind a view, as curl and as Python.

import { access, address } from "../core/api.js";
import { html, useRef, useState } from "../core/view.js";
import { say } from "./ask.js";

const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const absolute = (path) => new URL(path, location.href).href;

// A JSON string is a Python string too.
function forPython(value) {
  if (Array.isArray(value)) return `[${value.map(forPython).join(", ")}]`;
  if (value == null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map((pair) => pair.map(forPython).join(": "));
  return `{${pairs.join(", ")}}`;
}

function asCurl({ parts, query, body }, keyVariable) {
  return [
    `curl ${forShell(absolute(address(parts, query)))}`,
    keyVariable && `-H "Authorization: Bearer $${keyVariable}"`,
    body && `-d ${forShell(JSON.stringify(body))}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}

function asPython({ method, parts, query, body }, keyVariable) {
  const [, model, , id] = parts;
  const version = query.version && Number(query.version);
  const named = Object.entries({ ...(id && { id }), ...body, version })
    .filter(([, value]) => value != null)
    .map(([name, value]) => `    ${name}=${forPython(value)},`);
  const key = keyVariable ? `, os.environ["${keyVariable}"]` : "";
  return [
    ...(keyVariable ? ["import os"] : []),
    "from shardrec_client import Client",
    "",
    `client = Client(${forPython(absolute(".").replace(/\/$/, ""))}${key})`,
    `reply = client.${method}(`,
    `    ${forPython(model)},`,
    ...named,
    ")",
    "print(reply)",
  ].join("\n");
}

// `request` is {method, parts, query, body}, where `method` is the client's. No key is shown.
export function RequestCode({ request, needsAdmin }) {
  const [language, setLanguage] = useState("curl");
  const code = useRef();
  const isInference = request.body && !needsAdmin;
  const leastKey = isInference ? "SHARDREC_API_KEY" : "SHARDREC_ADMIN_KEY";
  const write = language === "curl" ? asCurl : asPython;
  const copy = () => {
    // The Clipboard API is missing on plain HTTP.
    getSelection().selectAllChildren(code.current);
    if (document.execCommand("copy")) say("Copied.");
  };
  return html`
    <details class="request">
      <summary>Show the request</summary>
      <div class="row">
        ${["curl", "Python"].map(
          (name) => html`
          <button type="button" class="small" aria-pressed=${name === language}
            onClick=${() => setLanguage(name)}>${name}</button>`,
        )}
        <button type="button" class="small quiet end" onClick=${copy}>Copy</button>
      </div>
      <pre ref=${code}>${write(request, access.get().key && leastKey)}</pre>
      <p class="hint">
        ${access.get().key && `Set ${leastKey} to ${isInference ? "that key or " : ""}the admin key. `}
        ${request.body?.because && "Unlike the lists on this page, its list counts in the online results."}
      </p>
    </details>`;
}
