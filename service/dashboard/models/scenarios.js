// A model's scenarios: requests for lists that are stored under a name.

import { ApiError, call, get, SLOW_SECONDS } from "../core/api.js";
import { useRemote } from "../core/remote.js";
import { change, changed, href } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { ask } from "../parts/ask.js";
import { Field, Form, TextField, useAction } from "../parts/form.js";
import { Card, Loaded } from "../parts/layout.js";

const EXAMPLE = '{"k": 8, "filter": {"column": "stock", "at_least": 1}}';
const VIEWS = { similar: "similar", together: "basket", popular: "trending", search: "search" };

export const useScenarios = (name) =>
  useRemote(name, async () => (await get(["models", name, "scenarios"])).scenarios, { every: 10 });

const reach = (name) =>
  name === "default" ? "every list of this model" : `every call that names ${name}`;

// The address may hold a scenario to `edit`, or the `request` of a new one.
export function ScenariosTab({ model, query }) {
  const remote = useScenarios(model.name);
  const edited = query.get("edit");
  const textOf = (scenarios) =>
    Object.hasOwn(scenarios, edited)
      ? JSON.stringify(scenarios[edited], null, 2)
      : query.get("request");
  return html`
    <${Loaded} remote=${remote}>${(scenarios) => html`
      <div class="grid">
        <${Card} title="Scenarios"
          about="Your application names one, and gets its rules. One named “default” applies to every list.">
          ${Object.keys(scenarios).length === 0 && html`<p class="faint">There are none yet.</p>`}
          ${Object.entries(scenarios).map(
            ([name, request]) => html`<${Scenario} key=${name} ...${{ model, name, request }} />`,
          )}
        <//>
        <${Card} title="Store a scenario">
          <${ScenarioForm} key=${String(query)} model=${model} scenarios=${scenarios} firstName=${edited}
            firstText=${textOf(scenarios)} />
        <//>
      </div>`}
    <//>`;
}

function Scenario({ model, name, request }) {
  const remove = () =>
    ask({
      title: `Delete the scenario ${name}?`,
      text:
        name === "default"
          ? "Its rules stop applying to every list of this model at once."
          : "Calls that name it will be refused.",
      button: "Delete the scenario",
      isRisky: true,
      run: () => call("DELETE", ["models", model.name, "scenarios", name]),
      done: `The scenario ${name} is deleted.`,
    });
  const rules = name === "default" ? null : JSON.stringify({ scenario: name });
  const view = href(["explore", model.name, VIEWS[request.verb] ?? "user"], { rules });
  return html`
    <section class="scenario" aria-label="Scenario ${name}">
      <div class="row">
        <h3>${name}</h3>
        <a class="button small end" href=${view}>Try it</a>
        <a class="button small" href=${changed({ edit: name, request: null })}>Edit</a>
        <button class="small" onClick=${remove}>Delete</button>
      </div>
      <pre>${JSON.stringify(request)}</pre>
    </section>`;
}

function parseRequest(text) {
  try {
    return { ...JSON.parse(text) };
  } catch (error) {
    throw new ApiError(`This is not JSON: ${error.message}`, 422, "body");
  }
}

function ScenarioForm({ model, scenarios, firstName, firstText }) {
  const [name, setName] = useState(firstName ?? "");
  const [text, setText] = useState(firstText ?? "");
  const [submit, { error }, setError] = useAction(() => {
    const options = { body: parseRequest(text), seconds: SLOW_SECONDS };
    async function store() {
      await call("PUT", ["models", model.name, "scenarios", name], options);
      change({ edit: name, request: null });
    }
    ask({
      title: `${Object.hasOwn(scenarios, name) ? "Replace" : "Store"} the scenario ${name}?`,
      text: `Within a second, it applies to ${reach(name)}.`,
      button: "Store it",
      run: store,
      onFieldError: setError,
      done: `The scenario ${name} is stored.`,
    });
  });
  return html`
    <${Form} onSubmit=${submit} error=${error} buttons=${html`<button class="primary">Save</button>`}>
      <${TextField} label="Name" at="scenario" required value=${name} onValue=${setName} />
      <${Field} label="Request, as JSON" at="body"
        hint="Any keys of a list request. You can also set rules in Explore, and save them from there.">${(
          attributes,
        ) => html`
        <textarea ...${attributes} rows="12" required spellcheck=${false} placeholder=${EXAMPLE}
          value=${text} onInput=${(event) => setText(event.target.value)} />`}
      <//>
    <//>`;
}
