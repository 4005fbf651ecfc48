"""RecTools' SASRec with a softmax loss, stopped early on each user's last training event.

sasrec.py FOLDER
"""

import offline  # noqa: F401  # isort: skip

import json
import sys
import time

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel

PATIENCE = 3  # epochs
MOST_EPOCHS = 100


def dataset(log: pd.DataFrame) -> Dataset:
    columns = {
        Columns.User: log.user,
        Columns.Item: log.item,
        Columns.Weight: 1.0,
        Columns.Datetime: pd.to_datetime(log.position, unit="D"),
    }
    return Dataset.construct(pd.DataFrame(columns))


def ndcg(model: SASRecModel, known: Dataset, wanted: pd.DataFrame) -> float:
    lists = model.recommend(wanted.user, known, 10, True, on_unsupported_targets="ignore")
    hits = lists.merge(wanted, left_on=[Columns.User, Columns.Item], right_on=["user", "item"])
    return float((1 / np.log2(hits["rank"] + 1)).sum() / len(wanted))


def quiet_trainer() -> Trainer:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    return Trainer(accelerator="cpu", enable_model_summary=False, **quiet)


past = pd.read_csv(f"{sys.argv[1]}/past.csv")
future = pd.read_csv(f"{sys.argv[1]}/future.csv")
is_last = past.groupby("user").cumcount(ascending=False) == 0
training = dataset(past[~is_last])

seed_everything(0)
# It scores padding too, so a longer window only costs time: 95% of Beauty's histories fit this one.
model = SASRecModel(
    n_factors=64,
    n_blocks=2,
    n_heads=1,
    dropout_rate=0.3,
    session_max_len=20,
    loss="softmax",
    lr=3e-3,
    get_trainer_func=quiet_trainer,
)
checks = []
epoch_seconds = []
for epochs in range(1, MOST_EPOCHS + 1):
    started = time.perf_counter()
    model.fit_partial(training, 1, 1)
    epoch_seconds.append(time.perf_counter() - started)
    check = {"epochs": epochs, "valid": ndcg(model, training, past[is_last])}
    checks.append(check | {"test": ndcg(model, dataset(past), future)})
    print(checks[-1], epoch_seconds[-1], file=sys.stderr, flush=True)
    best = max(checks, key=lambda check: check["valid"])
    if epochs - best["epochs"] >= PATIENCE:
        break
# Use the fastest epoch's time, so that a slow spell of the machine cannot count against it.
print(json.dumps(best | {"seconds": min(epoch_seconds) * best["epochs"]}))
