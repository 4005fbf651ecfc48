// Starts an evaluation of some versions on later rows.

import { call, SLOW_SECONDS } from "../core/api.js";
import { go, href } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { FileChooser } from "../parts/files.js";
import { Form, TextField, useAction } from "../parts/form.js";
import { Card } from "../parts/layout.js";

export function Evaluate({ name, versions }) {
  const [path, setPath] = useState("");
  const [evaluate, { isBusy, error }] = useAction(async () => {
    const options = { body: { path, versions }, seconds: SLOW_SECONDS };
    const job = await call("POST", ["models", name, "evaluate"], options);
    go(href(["jobs", job.id]));
  });
  return html`
    <${Card} title="Measure ${versions.length > 1 ? "both" : "it"} on later data"
      about="This is the fair test: all get the same rows, and none was trained on them.">
      <${FileChooser} chosen=${[path]} add=${([first]) => setPath(first)} remove=${() => setPath("")} />
      <${Form} onSubmit=${evaluate} error=${error}
        buttons=${html`<button class="primary" disabled=${isBusy}>Evaluate</button>`}>
        <${TextField} label="File with later rows" at="path" required value=${path}
          onValue=${setPath} hint="Pick one above, or type a folder, a pattern or an s3:// address." />
      <//>
    <//>`;
}
