import { html } from "./dom.js";
import { drawJobs } from "./jobs.js";
import { drawModels } from "./models.js";

const element = (id) => document.getElementById(id);
const state = { jobs: [], models: [], summaries: null, job: null, model: {}, tried: null, offline: false };

async function call(method, route, body) {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(`v1/${route}`, { method, body, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  const answer = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(answer.detail), { status: reply.status });
  return answer;
}

function say(text) {
  element("notice").textContent = text;
  element("notice").hidden = !text;
}

async function act(method, route, body) {
  try {
    await call(method, route, body && JSON.stringify(body));
    say("");
  } catch (error) {
    say(error.message);
  }
  await refresh();
}

function render() {
  const chooser = (key) => (value) => { state[key] = value; render(); };
  drawJobs(state.jobs, state.job, { choose: chooser("job"), act });
  offerTrial(drawModels(state.models, state.model, { choose: chooser("model"), act }));
}

// Versions never change, so the full listing is fetched only when the light one has.
async function refreshModels() {
  const summaries = JSON.stringify(await call("GET", "model-summaries"));
  if (summaries === state.summaries) return;
  state.models = (await call("GET", "models")).models;
  state.summaries = summaries;
}

async function refresh() {
  try {
    [{ jobs: state.jobs }] = await Promise.all([call("GET", "jobs?limit=20"), refreshModels()]);
    if (state.offline) say("");
    state.offline = false;
    element("sign-in").hidden = true;
    document.querySelector("main").hidden = false;
    render();
  } catch (error) {
    const refused = error.status === 401 || error.status === 403;
    element("sign-in").hidden = !refused;
    document.querySelector("main").hidden = refused;
    state.offline = true;
    say(refused ? (sessionStorage.getItem("key") ? "That is not the admin key." : "") : `The server does not answer: ${error.message}`);
  }
}

function examples({ features, user, item, task }) {
  const rows = { rows: [Object.fromEntries(Object.keys(features).map((name) => [name, ""]))] };
  const scoring = { predict: rows, explain: rows };
  const finding = user && item ? { recommend: { user: "", k: 5 }, similar: { item: "", k: 5 } } : {};
  return task === "retrieval" ? { ...finding, ...scoring } : { ...scoring, ...finding };
}

function offerTrial(version) {
  element("try").hidden = !version;
  if (!version) return;
  element("try-title").textContent = `Try ${version.name}, version ${version.version}`;
  const isNew = state.tried?.name !== version.name;
  state.tried = version;
  if (!isNew) return;
  element("verb").replaceChildren(...Object.keys(examples(version)).map((verb) => html("option", {}, verb)));
  showExample();
}

function showExample() {
  element("request").value = JSON.stringify(examples(state.tried)[element("verb").value]);
  element("reply").textContent = "";
}

element("verb").addEventListener("change", showExample);
element("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  const route = `models/${state.tried.name}/${element("verb").value}?version=${state.tried.version}`;
  // The text goes as typed: parsing it here would round ids past 2^53.
  element("reply").textContent = await call("POST", route, element("request").value)
    .then((answer) => JSON.stringify(answer, null, 1).replace(/\n {2,}|\n (?=[\]}])/g, " "), (error) => error.message);
});
element("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", element("key").value.trim());
  refresh();
});

while (true) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, 1000));
}
