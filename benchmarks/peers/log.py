"""A click log as the integer arrays that the peers take."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

Arrays = dict[str, np.ndarray]
LIST_LENGTH = 6


@dataclass
class Log:
    sizes: dict[str, int]
    """The rows in each feature's table. Row 0 is for padding and for ids unseen in training."""
    parts: dict[str, Arrays]

    def is_list(self, name: str) -> bool:
        return self.parts["train"][name].ndim == 2


def read(folder: Path) -> Log:
    if (folder / "train.csv").exists():
        frames = {p: pd.read_csv(folder / f"{p}.csv") for p in ("train", "valid", "test")}
    else:
        frames = {"train": pd.read_parquet(folder)}
    log = Log({}, {part: {"label": frame.label.to_numpy()} for part, frame in frames.items()})
    for name in frames["train"].columns.drop(["label", "timestamp", "row"], errors="ignore"):
        values = {part: frame[name] for part, frame in frames.items()}
        if name == "genres":
            values = {
                p: texts.str.split("|", expand=True).reindex(columns=range(LIST_LENGTH))
                for p, texts in values.items()
            }
        known = pd.Index(pd.unique(values["train"].to_numpy().ravel())).dropna()
        log.sizes[name] = len(known) + 1
        for part, texts in values.items():
            log.parts[part][name] = (
                known.get_indexer(texts.to_numpy().ravel()).reshape(texts.shape) + 1
            )
    return log
