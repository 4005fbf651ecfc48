// Uploads files, and lists those in the server's data root.

import { get, upload } from "../core/api.js";
import { size } from "../core/format.js";
import { reloadAll, useRemote } from "../core/remote.js";
import { html, shared, useEffect, useRef, useState } from "../core/view.js";
import { ask } from "./ask.js";
import { Check, useAction } from "./form.js";
import { Loaded, Problem } from "./layout.js";

// An upload may replace a file, so whatever was read from the files is loaded again after one.
export const uploadCount = shared(0);

const nameOf = (path) => path.split("/").at(-1);

// The children appear below the list of the server's files.
export function FileChooser({ chosen, add, remove, children }) {
  const [folder, setFolder] = useState("");
  return html`
    <div class="grid">
      <${Uploader} folder=${folder} onUploaded=${add} />
      <div><${Browser} ...${{ folder, setFolder, chosen, add, remove }} />${children}</div>
    </div>`;
}

function Uploader({ folder, onUploaded }) {
  const [progress, setProgress] = useState(null);
  // The user may change the chosen files during an upload, or leave the page.
  const latest = useRef();
  latest.current = onUploaded;
  useEffect(() => () => (latest.current = null), []);
  const pathOf = (file) => (folder ? `${folder}/${file.name}` : file.name);
  const [send, sending] = useAction(async (files, confirmed = []) => {
    const stored = [];
    try {
      for (const file of files) {
        const onProgress = (share) => setProgress({ name: file.name, share });
        await upload(file, pathOf(file), onProgress, confirmed.includes(file) || null);
        stored.push(pathOf(file));
      }
    } finally {
      setProgress(null);
      uploadCount.set(uploadCount.get() + 1);
      reloadAll();
      if (stored.length) latest.current?.(stored);
    }
  });
  const [take, taking] = useAction(async (given) => {
    const files = given.sort((one, other) => other.size - one.size); // the log, if nothing else tells
    const { entries, more } = await get(["data"], { folder });
    const isUnlisted = (file) => more || /^[_~]/.test(file.name);
    const isThere = (file) => entries.some(({ path }) => path === pathOf(file));
    const clashes = files.filter((file) => isThere(file) || isUnlisted(file));
    if (!clashes.length) return send(files);
    return ask({
      title: `Replace ${clashes.map(pathOf).join(", ")}?`,
      text: `The server ${clashes.every(isThere) ? "has" : "may have"} a file of that name, which will be lost.`,
      button: "Replace",
      isRisky: true,
      run: () => void send(files, clashes),
    });
  });
  const drop = (event) => {
    event.preventDefault();
    take([...event.dataTransfer.files]);
  };
  const pick = ({ target }) => {
    take([...target.files]);
    target.value = ""; // or the same file could not be picked twice
  };
  return html`
    <div class="drop" onDrop=${drop} onDragOver=${(event) => event.preventDefault()}>
      <label class="button primary">
        Upload files<input class="unseen" type="file" multiple disabled=${sending.isBusy} onChange=${pick} />
      </label>
      <p class="faint">Or drop them here. CSV, Excel, Parquet or JSON, compressed or not.</p>
      ${
        progress &&
        html`
        <label>Uploading ${progress.name}<progress value=${progress.share} /></label>`
      }
      <${Problem} error=${taking.error ?? sending.error} />
    </div>`;
}

function Browser({ folder, setFolder, chosen, add, remove }) {
  const listing = useRemote([folder], () => get(["data"], { folder }));
  const up = () => setFolder(folder.split("/").slice(0, -1).join("/"));
  const entry = ({ path, bytes }) => html`
    <li key=${path}>
      <${Check} checked=${chosen.includes(path)}
        onValue=${(isOn) => (isOn ? add([path]) : remove(path))}>${nameOf(path)}<//>
      ${
        bytes == null
          ? html`
          <button class="small quiet" aria-label="Open ${path}" onClick=${() => setFolder(path)}>
            Open folder
          </button>`
          : html`<span class="faint">${size(bytes)}</span>`
      }
    </li>`;
  return html`
    <div class="row">
      <h3>${folder ? `In ${folder}` : "On the server"}</h3>
      ${folder && html`<button class="small quiet" onClick=${up}>Up</button>`}
    </div>
    <div class="browser">
      <${Loaded} remote=${listing}>${({ entries, more }) => html`
        <ul>${entries.map(entry)}</ul>
        ${entries.length === 0 && html`<p class="faint">No files yet.</p>`}
        ${more && html`<p class="faint">There are more. Type a path below.</p>`}`}
      <//>
    </div>`;
}
