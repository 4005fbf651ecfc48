"""Gradient-boosted trees, tuned on validation: boosting.py FOLDER

As for logistic.py, the columns whose names start with n are numbers.
"""

import json
import sys
from itertools import product
from pathlib import Path

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

PARTS = ("train", "valid", "test")

table = pd.concat({part: pd.read_csv(Path(sys.argv[1]) / f"{part}.csv") for part in PARTS})
labels = table.pop("label")
table = table.astype({name: "category" for name in table if not name.startswith("n")})
runs = []
for leaves, features, penalty in product((8, 16, 32), (0.15, 0.5), (1, 20)):
    model = HistGradientBoostingClassifier(
        learning_rate=0.05,
        max_iter=1500,
        max_leaf_nodes=leaves,
        max_features=features,
        l2_regularization=penalty,
        early_stopping=True,
        n_iter_no_change=30,
        random_state=0,
    )
    model.fit(table.loc["train"], labels["train"], X_val=table.loc["valid"], y_val=labels["valid"])
    scores = {part: model.decision_function(table.loc[part]) for part in ("valid", "test")}
    runs.append({part: roc_auc_score(labels[part], scores[part]) for part in scores})
print(json.dumps(max(runs, key=lambda run: run["valid"])))
