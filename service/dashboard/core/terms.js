// What the dashboard calls the names that the API uses. A name that is not listed shows as it is.

export const TASKS = {
  retrieval: "Recommends what comes next",
  binary: "Predicts a yes or a no",
  regression: "Predicts a number",
};

export const KINDS = { train: "Training", export: "Export", evaluate: "Evaluation" };

export const PROMOTE = {
  auto: "Goes live unless a check holds it",
  always: "Always goes live",
  if_better: "Goes live if it beats the live version",
  never: "Stays off live traffic",
};

export const VERDICTS = {
  better: "Better than",
  worse: "Worse than",
  undecided: "No clear difference from",
};

export const PARTS = { valid: "Validation", test: "Test" };

export const MAIN_METRICS = { retrieval: "ndcg@10", binary: "auc", regression: "rmse" };

const METRICS = {
  "ndcg@10": "NDCG@10",
  "recall@10": "Recall@10",
  coverage: "Coverage",
  auc: "AUC",
  logloss: "Log loss",
  calibration: "Predicted / observed",
  rmse: "RMSE",
  mae: "MAE",
};
export const metricName = (name) => METRICS[name] ?? name;
export const isLowerBetter = (metric) => metric === "rmse";

export const METRIC_MEANINGS = {
  "ndcg@10": "How high in the top ten a user's next items come, from 0 to 1. Higher is better.",
  auc: "The chance that a yes is scored above a no. Guessing gets 0.5, and higher is better.",
  rmse: "The typical error, in the label's units. Lower is better.",
};

const SCORERS = {
  served: "This version",
  without_events: "This version, with no live events",
  fp32: "Before compression",
  popularity: "Best sellers",
  recent_popularity: "Recent best sellers",
  own_items: "The user's own items",
  mean: "The mean label",
  network: "The network alone",
  linear: "Item-to-item weights",
  item_mean: "Each item's mean label",
  sequence: "Sequence network",
  two_tower: "Two-tower network",
  content: "Item descriptions",
  popular: "Trends",
  own: "Repeat purchases",
  segment: "Similar users",
  follows: "What follows",
  fresh: "New items",
  taste: "Favourite categories",
  due: "Due again",
  impressions: "Ignored items",
};

export function scorerName(name, task) {
  if (name === "linear" && task !== "retrieval") return "A linear model";
  return SCORERS[name] ?? name;
}

export const baselinesOf = (task) =>
  task === "retrieval" ? ["popularity", "recent_popularity", "own_items"] : ["linear", "mean"];

export const SEGMENTS = {
  short_history: "Users with up to 5 events",
  strangers: "Users with no earlier event",
  known_users: "Known users",
  new_items: "Items new to the user",
};
