// Explore: what a model answers, as lists that a person can read.
//
// Views share a `scene`: {name, version, against, live, revision, query, rules, catalogue, job, task}.
// `version` is null for whichever answers live traffic, and `against` is one to show beside it.

import { get } from "../core/api.js";
import { useRemote, useSummaries } from "../core/remote.js";
import { change, changed, go, href, settle } from "../core/router.js";
import { html, useEffect, useStored } from "../core/view.js";
import { NoModels } from "../models/list.js";
import { SelectField, versionOptions } from "../parts/form.js";
import { Card, Guarded, Loaded, PageHead, Tabs } from "../parts/layout.js";
import { AudienceView } from "./audience.js";
import { loadCatalogue } from "./catalogue.js";
import { HiddenView } from "./hidden.js";
import { readRules, ruledColumns } from "./rule_values.js";
import { ScoreView } from "./score.js";
import { BasketView, SearchView, SimilarView, TrendingView, UserView } from "./views.js";

const LIST_VIEWS = {
  user: ["For a user", UserView],
  similar: ["Similar", SimilarView],
  basket: ["Basket", BasketView],
  trending: ["Trending", TrendingView],
  search: ["Search", SearchView],
  audience: ["Audience", AudienceView],
  hidden: ["Hidden", HiddenView],
};
const SCORE_VIEWS = { score: ["Score", ScoreView] };
const UNPAIRED = ["audience", "hidden", "score"]; // these show one version only
const LAST_MODEL = "shardrec-explored-model";

export function ExplorePage({ name, rest, query }) {
  const models = useSummaries();
  useEffect(() => {
    const last = models.find((model) => model.name === localStorage.getItem(LAST_MODEL));
    if (name) localStorage.setItem(LAST_MODEL, name);
    else if (models.length) settle(href(["explore", (last ?? models[0]).name]));
  }, [name, models.length]);
  if (!models.length) return html`<${PageHead} title="Explore" /><${Card}><${NoModels} /><//>`;
  return name && html`<${Explore} name=${name} view=${rest[0]} query=${query} models=${models} />`;
}

// `version` is the address's, or without a live one the newest.
async function loadModel(name, version, shown) {
  const result = await get(["models", name, "versions", shown]);
  const hasItems = Boolean(result.user && result.item);
  const job = await get(["models", name, "versions", shown, "job-file"]);
  return { result, job, catalogue: hasItems ? await loadCatalogue(name, version) : null };
}

function Explore({ name, view, query, models }) {
  const { live, revision, versions = [] } = models.find((model) => model.name === name) ?? {};
  const version = query.get("version") ?? (live ? null : versions.at(-1));
  const shown = version ?? live ?? 1;
  const remote = useRemote([name, version], () => loadModel(name, version, shown), {
    stamp: shown,
  });
  const [chosenTitle, chooseTitle] = useStored(localStorage, `shardrec-title-${name}`);
  const found = remote.data?.catalogue;
  const title = found?.columns.includes(chosenTitle) ? chosenTitle : found?.title;
  const rules = readRules(query);
  const catalogue = found && { ...found, title, ruled: ruledColumns(rules) };
  const scene = {
    name,
    version,
    against: query.get("against"),
    live,
    revision,
    query,
    rules,
    catalogue,
    job: remote.data?.job,
    task: remote.data?.result.task,
  };
  const options = versionOptions(versions);
  return html`
    <${PageHead} title="Explore ${name}">
      <div class="toolbar">
        <${SelectField} label="Model" options=${models.map((model) => model.name)} value=${name}
          onValue=${(other) => go(href(["explore", other]))} />
        <${SelectField} label="Version" blank=${live && "Live traffic"} options=${options}
          value=${version} onValue=${(value) => change({ version: value })} />
        ${
          catalogue &&
          versions.length > 1 &&
          !UNPAIRED.includes(view) &&
          html`
          <${SelectField} label="Compare with" blank="No other" options=${options}
            value=${scene.against}
            onValue=${(against) => change({ against })} />`
        }
        ${
          catalogue?.columns.length > 1 &&
          html`
          <${SelectField} label="Name items by" blank=${!title && "Their id"}
            options=${catalogue.columns}
            value=${title} onValue=${chooseTitle} />`
        }
      </div>
    <//>
    <${Loaded} remote=${remote}>${({ result }) => html`
      <${Views} scene=${scene} result=${result} view=${view} />`}
    <//>`;
}

function Views({ scene, result, view }) {
  const views = {
    ...(scene.catalogue && LIST_VIEWS),
    ...(result.task !== "retrieval" && SCORE_VIEWS),
  };
  const current = Object.hasOwn(views, view) ? view : Object.keys(views)[0];
  const inBasket = scene.query.getAll("basket").length;
  const tabs = Object.entries(views).map(([each, [text]]) => ({
    text: each === "basket" && inBasket ? `${text} (${inBasket})` : text,
    href: changed({}, ["explore", scene.name, each]),
    isCurrent: each === current,
  }));
  const [, View] = views[current];
  return html`
    <${Tabs} label="Views" tabs=${tabs} />
    <${Guarded} key=${current}><${View} scene=${scene} result=${result} /><//>`;
}
