// The changes to a model's traffic. Each names its target and asks. It sends the revision that the
// page showed, so the server refuses it if the traffic has moved since.

import { ApiError, call, get, SLOW_SECONDS } from "../core/api.js";
import { percent } from "../core/format.js";
import { TASKS } from "../core/terms.js";
import { ask } from "../parts/ask.js";
import { isHeld } from "./held.js";

function send(model, method, route, body) {
  const query = { revision: model.revision };
  return () => call(method, ["models", model.name, route], { body, query, seconds: SLOW_SECONDS });
}

// For a change that the server takes no revision with, such as a job that will go live later.
export async function requireUnmoved({ name, revision }) {
  if ((await get(["models", name])).revision === revision) return;
  throw new ApiError(`The traffic of ${name} has changed meanwhile, so nothing was done.`, 409);
}

// `model.versions` are whole results here.
function warningsFor(model, number) {
  const [result, live] = [number, model.live].map((n) =>
    model.versions.find(({ version }) => version === n),
  );
  if (!result) return [];
  const purpose = ({ task, user, item }) =>
    TASKS[task].toLowerCase() + (user && item ? `, by ${user} and ${item}` : "");
  const differs = live && purpose(live) !== purpose(result);
  return [
    ...(differs
      ? [`Version ${live.version} ${purpose(live)}. Version ${number} ${purpose(result)}.`]
      : []),
    ...(isHeld(model, result) ? result.held.map((reason) => `Its job held it. ${reason}`) : []),
  ];
}

function effect({ live, split }) {
  const replaced = live ? `, in place of version ${live}` : "";
  const ended = split ? " The traffic split ends, and its results are kept." : "";
  return `It will answer all requests at once${replaced}.${ended}`;
}

export const sharesText = (shares) =>
  Object.entries(shares)
    .map(([n, share]) => `${percent(share)} to version ${n}`)
    .join(", ");

export const promote = (model, version) =>
  ask({
    title: `Make version ${version} of ${model.name} live?`,
    text: effect(model),
    warnings: warningsFor(model, version),
    button: `Promote version ${version}`,
    run: send(model, "PUT", "live", { version }),
    done: `Version ${version} of ${model.name} is live.`,
  });

export const rollBack = (model) =>
  ask({
    title: `Roll ${model.name} back to version ${model.previous}?`,
    text: effect(model),
    warnings: warningsFor(model, model.previous),
    button: `Roll back to version ${model.previous}`,
    run: send(model, "POST", "rollback"),
    done: `Version ${model.previous} of ${model.name} is live.`,
  });

export const splitTraffic = (model, shares, onSplit) =>
  ask({
    title: `Split the users of ${model.name}?`,
    text: `${sharesText(shares)}. Each user keeps to one version, and results are counted afresh.`,
    button: "Start the split",
    run: () => send(model, "PUT", "traffic", { shares })().then(onSplit),
    done: "The split has begun.",
  });

export const endSplit = (model) =>
  ask({
    title: `End the split of ${model.name}?`,
    text: `All users go back to version ${model.live}. The results are kept.`,
    button: "End the split",
    run: send(model, "DELETE", "traffic"),
    done: "The split has ended.",
  });

export const deleteVersion = (model, version, onDeleted) =>
  ask({
    title: `Delete version ${version} of ${model.name}?`,
    text: `This cannot be undone.${version === model.previous ? " A rollback would go to it now." : ""}`,
    button: `Delete version ${version}`,
    isRisky: true,
    run: () => call("DELETE", ["models", model.name, "versions", version]).then(onDeleted),
    done: `Version ${version} of ${model.name} is deleted.`,
  });
