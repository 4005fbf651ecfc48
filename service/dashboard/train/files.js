// Uploads files, and picks them from the server's data root.

import { get, upload } from "../core/api.js";
import { size } from "../core/format.js";
import { reloadAll, useRemote } from "../core/remote.js";
import { route } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { ask } from "../parts/ask.js";
import { Check, useAction } from "../parts/form.js";
import { Badge, Loaded, Problem } from "../parts/layout.js";
import { uploadCount } from "./sample.js";

const nameOf = (path) => path.split("/").at(-1);

export function FilePicker({ chosen, tables, onChoose }) {
  const [folder, setFolder] = useState("");
  const add = (paths) => onChoose([...new Set([...chosen, ...paths])]);
  const remove = (path) => onChoose(chosen.filter((each) => each !== path));
  // Files with the same columns are read as one table, which has the first one's name.
  const isTable = (path) => !tables || tables.some(({ name }) => `${name}/`.startsWith(`${path}/`));
  const roleOf = (path) => (isTable(path) ? "side table" : "more rows");
  const putFirst = (path) => onChoose([...new Set([path, ...chosen])]);
  return html`
    <div class="grid">
      <${Uploader} folder=${folder} onUploaded=${add} />
      <div>
        <${Browser} ...${{ folder, setFolder, chosen, add, remove }} />
        <${TypedPath} add=${add} />
      </div>
    </div>
    <ul class="chosen" aria-label="Chosen data">
      ${chosen.map(
        (path, place) => html`
        <li class="row" key=${path}>
          <${Badge} kind=${place ? "" : "accent"}>${place ? roleOf(path) : "log"}<//>
          <b>${path}</b>
          ${place > 0 && isTable(path) && html`
            <button class="small quiet" onClick=${() => putFirst(path)}>Make it the log</button>`}
          <button class="small quiet" onClick=${() => remove(path)}>Remove</button>
        </li>`,
      )}
    </ul>`;
}

function Uploader({ folder, onUploaded }) {
  const [progress, setProgress] = useState(null);
  const pathOf = (file) => (folder ? `${folder}/${file.name}` : file.name);
  const [send, sending] = useAction(async (files, confirmed = []) => {
    const place = route.get().parts.join("/");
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
      if (stored.length && route.get().parts.join("/") === place) onUploaded(stored);
    }
  });
  const [take, taking] = useAction(async (given) => {
    const files = given.sort((one, other) => other.size - one.size); // the log is the largest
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
      ${progress && html`
        <label>Uploading ${progress.name}<progress value=${progress.share} /></label>`}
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

function TypedPath({ add }) {
  const [path, setPath] = useState("");
  const submit = (event) => {
    event.preventDefault();
    add([path]);
    setPath("");
  };
  return html`
    <form class="row unwrapped" onSubmit=${submit}>
      <input aria-label="Path" placeholder="Or type logs/*.csv, or s3://…" required
        value=${path} onInput=${(event) => setPath(event.target.value)} />
      <button>Add</button>
    </form>`;
}
