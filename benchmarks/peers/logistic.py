"""Logistic regression on one-hot ids and log numbers, tuned on validation: logistic.py FOLDER"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score


def features(row: dict[str, str]) -> dict[str, object]:
    encoded: dict[str, object] = {}
    for name, text in row.items():
        if name.startswith("n") and text:
            encoded[name] = float(np.log1p(max(0, float(text))))
        elif name != "label":
            encoded[name] = text.split("|")
    return encoded


parts = {
    part: pd.read_csv(Path(sys.argv[1]) / f"{part}.csv", dtype=str, keep_default_na=False)
    for part in ("train", "valid", "test")
}
rows = {part: [features(row) for row in table.to_dict("records")] for part, table in parts.items()}
vectorizer, runs = DictVectorizer(sparse=True).fit(rows["train"]), []
inputs = {part: vectorizer.transform(dicts) for part, dicts in rows.items()}
for strength in (0.01, 0.03, 0.1, 0.3, 1, 3):
    model = LogisticRegression(C=strength, max_iter=300).fit(inputs["train"], parts["train"].label)
    scores = {part: model.decision_function(inputs[part]) for part in ("valid", "test")}
    runs.append(
        {part: roc_auc_score(parts[part].label, predicted) for part, predicted in scores.items()}
    )
print(json.dumps(max(runs, key=lambda run: run["valid"])))
