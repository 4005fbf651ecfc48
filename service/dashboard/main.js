// The shell: navigation, the server's health, signing in, and which page an address shows.

import { KeysPage } from "./admin/keys.js";
import { UsersPage } from "./admin/users.js";
import { access, get, setKey } from "./core/api.js";
import { Summaries, useRemote } from "./core/remote.js";
import { href, route } from "./core/router.js";
import { html, render } from "./core/view.js";
import { ExplorePage } from "./explore/page.js";
import { JobPage } from "./jobs/job.js";
import { JobsPage } from "./jobs/list.js";
import { ModelsPage } from "./models/list.js";
import { ModelPage } from "./models/model.js";
import { Overlays } from "./parts/ask.js";
import { Empty, Guarded, Prose } from "./parts/layout.js";
import { SignIn } from "./sign_in.js";
import { TrainPage } from "./train/page.js";

const SECTIONS = {
  models: "Models",
  explore: "Explore",
  jobs: "Jobs",
  train: "Train",
  users: "Users",
  keys: "Keys",
};
const POLL_SECONDS = 2;
const PATIENCE_SECONDS = 6;

function Page({ parts, query }) {
  const [section = "models", name, ...rest] = parts;
  const given = { name, rest, query };
  if (section === "models") return html`<${name ? ModelPage : ModelsPage} ...${given} />`;
  if (section === "jobs") return html`<${name ? JobPage : JobsPage} id=${name} query=${query} />`;
  if (section === "explore") return html`<${ExplorePage} ...${given} />`;
  if (section === "train") return html`<${TrainPage} query=${query} />`;
  if (section === "users") return html`<${UsersPage} query=${query} />`;
  if (section === "keys") return html`<${KeysPage} />`;
  return html`<${Empty} title="There is no such page"><a href="#/">Go to the models</a><//>`;
}

function Header({ section, status, canSignOut }) {
  return html`
    <header>
      <a class="brand" href="#/">shardrec</a>
      <nav aria-label="Sections">
        ${
          section &&
          Object.entries(SECTIONS).map(
            ([name, text]) => html`
          <a href=${href([name])} aria-current=${name === section ? "page" : null}>${text}</a>`,
          )
        }
      </nav>
      <div class="row">
        ${status}
        <a href="docs">API</a>
        ${canSignOut && html`<button class="small" onClick=${signOut}>Sign out</button>`}
      </div>
    </header>`;
}

function signOut() {
  sessionStorage.clear(); // with any job file that was being edited
  setKey(null);
}

function SignedIn({ canSignOut }) {
  const { parts, query } = route.use();
  const { data, error, time } = useRemote(
    "summaries",
    () => get(["model-summaries"], {}, { seconds: PATIENCE_SECONDS }),
    { every: POLL_SECONDS },
  );
  const status =
    (data || error) &&
    html`
    <span class="status ${error ? "bad" : "good"}">${error ? "No answer" : "Connected"}</span>`;
  return html`
    <${Header} section=${parts[0] ?? "models"} status=${status} canSignOut=${canSignOut} />
    ${
      error &&
      html`
      <div class="outage" role="alert">
        <${Prose} text=${error.message} />
        ${time && ` What you see is from ${time.toLocaleTimeString()}.`} Trying again…
      </div>`
    }
    <main>
      ${
        data &&
        html`
        <${Summaries.Provider} value=${data.models}>
          <${Guarded} key=${parts.slice(0, 2).join("/")}>
            <${Page} parts=${parts} query=${query} />
          <//>
        <//>`
      }
    </main>
    <${Overlays} />`;
}

function App() {
  const { key, refusal } = access.use();
  if (!refusal) return html`<${SignedIn} key=${key} canSignOut=${Boolean(key)} />`;
  return html`<${Header} /><main><${SignIn} refusal=${refusal} sentKey=${key} /></main>`;
}

render(html`<${App} />`, document.getElementById("app"));
