"""Trains one peer's DCNv2: dim 16, two cross layers, layers of 128 and 64, batches of 2048.

    rankers.py PEER FOLDER EPOCHS [ROWS]

Prints the training seconds and AUCs after each epoch. Evaluation is not timed.
"""

import offline  # noqa: F401  # isort: skip

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from log import LIST_LENGTH, Arrays, Log, read
from sklearn.metrics import roc_auc_score

DIM, LAYERS, BATCH = 16, [128, 64], 2048
Scorer = Callable[[Arrays], Any]


def tensors(arrays: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(values) for name, values in arrays.items()}


def fuxictr(log: Log) -> Iterator[Scorer]:
    """Train FuxiCTR with its tuned recipe.

    That is Adam at 5e-3, L2 of 1e-4 on the tables, dropout, and a learning-rate cut on a plateau.
    """
    from fuxictr.features import FeatureMap
    from fuxictr.pytorch.dataloaders.npz_dataloader import NpzDataLoader
    from fuxictr.pytorch.layers import CrossNetV2, FeatureEmbedding, MLP_Block
    from fuxictr.pytorch.models import BaseModel

    scratch = tempfile.TemporaryDirectory(dir=".")
    folder = Path(scratch.name)
    as_list = {
        "type": "sequence",
        "max_len": LIST_LENGTH,
        "feature_encoder": "layers.MaskedAveragePooling()",
    }
    features = [
        {
            name: {"source": "", "type": "categorical", "padding_idx": 0, "vocab_size": size}
            | (as_list if log.is_list(name) else {})
        }
        for name, size in log.sizes.items()
    ]
    (folder / "map.json").write_text(
        json.dumps({"dataset_id": "log", "labels": ["label"], "features": features})
    )
    (feature_map := FeatureMap("log", scratch.name)).load(
        str(folder / "map.json"), {"embedding_dim": DIM}
    )
    np.savez(folder / "train.npz", **log.parts["train"])
    loader = NpzDataLoader(feature_map, str(folder / "train.npz"), BATCH, True, num_workers=1)

    class Dcn(BaseModel):  # its model zoo is not in the wheel
        def __init__(self) -> None:
            super().__init__(
                feature_map,
                embedding_regularizer=1e-4,
                verbose=0,
                model_root=scratch.name,
                metrics=["AUC"],
            )
            width = DIM * len(features)
            self.tables, self.cross = FeatureEmbedding(feature_map, DIM), CrossNetV2(width, 2)
            self.deep = MLP_Block(width, LAYERS, dropout_rates=0.2)
            self.head = torch.nn.Linear(width + LAYERS[-1], 1)
            self.compile("adam", "binary_crossentropy", 5e-3)
            self.reset_parameters()

        def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            x = self.tables(self.get_inputs(batch), flatten_emb=True)
            return {"y_pred": self.head(torch.cat([self.cross(x), self.deep(x)], 1)).sigmoid()}

    model, best, stalls = Dcn(), 0.0, 0
    model._max_gradient_norm = 10.0
    while stalls < 2:
        model.train()
        for batch in loader:
            model.train_step(batch)
        valid = yield lambda part: model.eval()(tensors(part))["y_pred"]
        best, stalls = (valid, 0) if valid > best else (best, stalls + 1)
        if stalls:
            model.lr_decay()


def rechub(log: Log) -> Iterator[Scorer]:
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DCNv2
    from torch_rechub.trainers import CTRTrainer
    from torch_rechub.utils.data import TorchDataset

    features = [
        SequenceFeature(name, size, DIM, padding_idx=0)
        if log.is_list(name)
        else SparseFeature(name, size, DIM)
        for name, size in log.sizes.items()
    ]
    model = DCNv2(features, 2, {"dims": LAYERS, "dropout": 0.2}, use_low_rank_mixture=False)
    trainer = CTRTrainer(model, optimizer_params={"lr": 5e-3, "weight_decay": 1e-5})
    train = log.parts["train"]
    rows = TorchDataset({name: train[name] for name in log.sizes}, train["label"])
    loader = torch.utils.data.DataLoader(rows, BATCH, shuffle=True, num_workers=2)
    while True:
        trainer.train_one_epoch(loader)
        yield lambda part: model.eval()(tensors(part))


def deepctr(log: Log) -> Iterator[Scorer]:
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
    from deepctr_torch.models import DCN

    columns = [SparseFeat(name, size, DIM) for name, size in log.sizes.items()]
    columns = [VarLenSparseFeat(c, LIST_LENGTH) if log.is_list(c.name) else c for c in columns]
    model = DCN([], columns, 2, "matrix", LAYERS, dnn_dropout=0.2)
    model.compile(torch.optim.Adam(model.parameters(), 5e-3), "binary_crossentropy")
    while True:
        model.fit(dict(log.parts["train"]), log.parts["train"]["label"], BATCH, verbose=0)
        yield lambda part: model.predict(dict(part), 8192)


def plain(log: Log) -> Iterator[Scorer]:
    """Train in plain PyTorch, with sparse Adagrad on the tables and all tensors in memory."""
    from network import Dcn

    tables = torch.nn.ModuleDict(
        {n: torch.nn.Embedding(s, DIM, sparse=True) for n, s in log.sizes.items()}
    )
    network, train = Dcn(DIM * len(tables)), tensors(log.parts["train"])
    optimizers = [
        torch.optim.Adagrad(tables.parameters(), 0.1),
        torch.optim.Adam(network.parameters(), 2e-3),
    ]
    while True:
        for batch in torch.randperm(len(train["label"])).split(BATCH):
            logits = network(
                torch.cat([table(train[name][batch]) for name, table in tables.items()], 1)
            )
            torch.nn.functional.binary_cross_entropy_with_logits(
                logits, train["label"][batch].float()
            ).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        yield lambda part: None


def main(peer: str, folder: Path, epochs: int, rows: int | None) -> None:
    torch.manual_seed(0)
    log, curve, seconds, valid = read(folder), [], 0.0, None
    log.parts["train"] = {
        name: values[-rows if rows else 0 :] for name, values in log.parts["train"].items()
    }
    training = {"fuxictr": fuxictr, "rechub": rechub, "deepctr": deepctr, "plain": plain}[peer]
    # A first run on one batch pays for the imports.
    next(training(Log(log.sizes, {"train": {k: v[:BATCH] for k, v in log.parts["train"].items()}})))
    trainer: Any = training(log)
    for _ in range(epochs):
        started = time.perf_counter()
        try:
            score = trainer.send(valid)
        except StopIteration:
            break
        seconds += time.perf_counter() - started
        with torch.no_grad():
            parts = {name: part for name, part in log.parts.items() if name != "train"}
            aucs = {name: roc_auc_score(part["label"], score(part)) for name, part in parts.items()}
        curve.append({"seconds": seconds, **aucs})
        valid = aucs.get("valid")
    speed = len(curve) * len(log.parts["train"]["label"]) / seconds
    print("\n" + json.dumps({"rows_per_second": speed, "curve": curve}))


if __name__ == "__main__":
    main(
        sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]) if sys.argv[4:] else None
    )
