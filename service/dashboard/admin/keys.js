// The stored API keys.

import { access, call, get } from "../core/api.js";
import { moment } from "../core/format.js";
import { useRemote, useSummaries } from "../core/remote.js";
import { html, useState } from "../core/view.js";
import { ask } from "../parts/ask.js";
import { Check, FieldRow, Form, TextField, typedValues, useAction } from "../parts/form.js";
import { Card, Loaded, Notice, PageHead, Prose, Table } from "../parts/layout.js";

const SCOPES = {
  lists: "ask for recommendations, and make browser tokens",
  predict: "score rows",
  events: "send events, and make browser tokens",
  catalogue: "read items, and change items and users",
  jobs: "upload data, train and promote",
  admin: "do everything",
};
const IS_OPEN =
  "This server has no `SHARDREC_ADMIN_KEY`. It answers only this machine, " +
  "and a call without a key may do everything.";

export function KeysPage() {
  const [created, setCreated] = useState(null);
  const remote = useRemote("keys", () => get(["keys"]), { stamp: created?.id });
  const head = ["Name", "", "Scopes", "Models", "Fields", "Origins", "Made"];
  const isCurrent = remote.data?.keys.some(({ id }) => id === created?.id);
  return html`
    <${PageHead} title="Keys" />
    ${!access.get().key && html`<${Notice} kind="warm"><${Prose} text=${IS_OPEN} /><//>`}
    <${Card} title="Stored keys" about="The keys in the server's environment are not listed here.">
      <${Loaded} remote=${remote}>${({ keys }) =>
        keys.length
          ? html`<${Table} stacks head=${head} rows=${keys.map(row)} />`
          : html`<p class="faint">There are none yet.</p>`}
      <//>
    <//>
    <${Card} title="Make a key">
      <${KeyForm} key=${created?.id} onCreated=${setCreated} />
      ${
        isCurrent &&
        html`
        <${Notice} kind="good">
          Copy the key of ${created.name} now. It cannot be shown again.
          <pre class="secret" ref=${(box) => box?.scrollIntoView({ block: "nearest" })}>${created.key}</pre>
        <//>`
      }
    <//>`;
}

function row({ id, name, scopes, models, fields, origins, created }) {
  const revoke = () =>
    ask({
      title: `Revoke the key ${name}?`,
      text: "It and its tokens stop working within a second. This cannot be undone.",
      button: "Revoke the key",
      isRisky: true,
      run: () => call("DELETE", ["keys", id]),
      done: `The key ${name} is revoked.`,
    });
  const listed = (values, otherwise) => (values ? values.join(", ") || "None" : otherwise);
  const cells = [
    html`<b>${name}</b>`,
    html`<button class="small" onClick=${revoke}>Revoke</button>`,
    scopes.join(", "),
    listed(models, "All"),
    listed(fields, "All, and none for its tokens"),
    listed(origins, "None"),
    html`<time>${moment(created)}</time>`,
  ];
  return { key: id, cells };
}

function KeyForm({ onCreated }) {
  const [given, setGiven] = useState({ scopes: ["lists"], models: [] });
  const bound = (key) => ({
    at: key,
    value: given[key],
    onValue: (value) => setGiven({ ...given, [key]: value }),
  });
  const member = (key, value, text) => {
    const others = given[key].filter((each) => each !== value);
    const toggle = (isOn) => setGiven({ ...given, [key]: isOn ? [...others, value] : others });
    return html`<${Check} checked=${given[key].includes(value)} onValue=${toggle}>${text}<//>`;
  };
  const [submit, { isBusy, error }] = useAction(async () => {
    const unlessEmpty = (values) => (values.length ? values : undefined);
    const body = {
      ...given,
      models: unlessEmpty(given.models),
      fields: unlessEmpty(typedValues(given.fields ?? "")),
      origins: unlessEmpty(typedValues(given.origins ?? "")),
    };
    onCreated(await call("POST", ["keys"], { body }));
  });
  const models = useSummaries();
  return html`
    <${Form} onSubmit=${submit} error=${error}
      buttons=${html`<button class="primary" disabled=${isBusy}>Make the key</button>`}>
      <div class="fields">
        <${TextField} label="Name" required hint="Who will use it." ...${bound("name")} />
        <${TextField} label="Item fields that it may read" placeholder="title; price" ...${bound("fields")}
          hint="If blank, the key reads all of them and its tokens read none." />
        <${TextField} label="Sites that may use its tokens" placeholder="https://shop.example"
          ...${bound("origins")} hint="Separate several with semicolons." />
      </div>
      <p class="label">Scopes</p>
      <div class="scopes">
        <${FieldRow} at="scopes">
          ${Object.entries(SCOPES).map(([scope, what]) =>
            member("scopes", scope, html`<b>${scope}</b>: ${what}`),
          )}
        <//>
      </div>
      ${
        models.length > 0 &&
        html`
        <p class="label">Models</p>
        <${FieldRow} at="models" hint="With none ticked, the key is for all models, later ones too.">
          ${models.map(({ name }) => member("models", name, name))}
        <//>`
      }
    <//>`;
}
