// What all models hold of one user, and their erasure.

import { call, getOrNull, SLOW_SECONDS } from "../core/api.js";
import { counted } from "../core/format.js";
import { useRemote } from "../core/remote.js";
import { change, href } from "../core/router.js";
import { html, useEffect, useState } from "../core/view.js";
import { ask } from "../parts/ask.js";
import { Form, TextField } from "../parts/form.js";
import { Card, Facts, Loaded, PageHead } from "../parts/layout.js";

// null where no model knows the id.
const loadUser = (id) => getOrNull(["users", id], {}, { seconds: SLOW_SECONDS });

export function UsersPage({ query }) {
  const id = query.get("id");
  const [typed, setTyped] = useState(id);
  useEffect(() => setTyped(id), [id]);
  const remote = useRemote(id, () => loadUser(id));
  return html`
    <${PageHead} title="Users" />
    <${Card} title="Look up or erase a user">
      <${Form} onSubmit=${() => change({ id: typed.trim() })} buttons=${html`<button>Look up</button>`}>
        <${TextField} label="User id" required value=${typed} onValue=${setTyped}
          hint="The exact id. To find it from a name or an e-mail address, search in Explore." />
      <//>
    <//>
    ${
      id &&
      html`
      <${Card} title="User ${id}">
        <${Loaded} remote=${remote}>${(user) => html`<${Holdings} id=${id} user=${user} />`}<//>
      <//>`
    }`;
}

function Holdings({ id, user }) {
  const models = Object.entries(user?.models ?? {});
  const erase = () =>
    ask({
      title: `Erase the user ${id}?`,
      text:
        "Their events and fields are deleted, no model serves their history, and later jobs leave out " +
        "their rows. Your own files, your backups and the files of older versions still hold them. " +
        "This cannot be undone.",
      warnings: user ? [] : ["No model has this id. Check that it is the id, and not a name."],
      button: "Erase the user",
      isRisky: true,
      run: () => call("DELETE", ["users", id], { seconds: SLOW_SECONDS }),
      done: `The user ${id} is erased.`,
    });
  const holding = ([name, { version, history, fields }]) => html`
    <h3>
      ${version ? html`<a href=${href(["explore", name, "user"], { user: user.id })}>${name}</a>` : name}
      <span class="faint">${counted(history.length, "event")}</span>
    </h3>
    <${Facts} facts=${Object.entries(fields)} />`;
  return html`
    ${models.map(holding)}
    ${!user && html`<p>No model has a user with this id.</p>`}
    <div class="row buttons"><button class="risky" onClick=${erase}>Erase from all models</button></div>`;
}
