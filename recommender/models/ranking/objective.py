"""The binary and regression tasks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from embeddings.train.sharded import ShardedTables
from recommender.data.rows import EncodedRows
from recommender.features.encoding import NumberScaler
from recommender.inference.predict import to_scores
from training.evaluate.metrics import Evaluation, evaluate_scores
from training.fit.context import Batch, Setting
from training.fit.stream import PLACE
from training.settings import VALIDATION_BATCH


class Ranking:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._schema = setting, setting.schema
        self._scaler = NumberScaler(self._schema.features)

    def batches(self, epoch: int, skip: int) -> Iterator[Batch]:
        setting = self._setting

        def ready(rows: EncodedRows) -> EncodedRows:
            bags, rarity = setting.with_id_dropout(rows, self._schema.slots, rows[PLACE], epoch)
            arrays = {"numbers": self._scaler(rows["numbers"]), "decay": rarity * setting.recipe.l2}
            return EncodedRows(rows.size, bags, rows.arrays | arrays)

        for rows in setting.train.batches([setting.seed, epoch], skip, ready):
            yield Batch(rows.bags, setting.train.share, rows["decay"], rows)

    def loss(self, batch: Batch, pooled: Tensor, epoch: int) -> Tensor:
        setting, rows, schema = self._setting, batch.rows, self._schema
        pooled = pooled if rows.size == batch.size else pooled[: rows.size]
        pooled = setting.with_dropout(pooled, rows, epoch)
        outputs = setting.network(pooled, setting.tensor(rows["numbers"]))
        labels = setting.tensor(rows["label"])
        if schema.task == "binary":
            losses = binary_cross_entropy_with_logits(outputs, labels, reduction="none")
        else:
            # Scaled to about the curvature of log loss, so that one set of
            # rates and penalties fits both.
            losses = (outputs - (labels - schema.label_mean) / schema.label_deviation) ** 2 / 4
        if "weight" in rows.arrays:
            losses = losses * (setting.tensor(rows["weight"]) / setting.prepared.weight_mean)
        return losses.sum()

    @torch.no_grad()
    def scores(self, tables: ShardedTables) -> tuple[np.ndarray, np.ndarray]:
        """The scores and labels of this worker's validation rows."""
        setting, scores, labels = self._setting, [], []
        stream = setting.stream("valid", VALIDATION_BATCH)
        for rows in stream.batches():
            pooled = tables.read(rows.bags, stream.share)[: rows.size]
            outputs = setting.network(pooled, setting.tensor(self._scaler(rows["numbers"])))
            scores.append(to_scores(self._schema, outputs))
            labels.append(rows["label"])
        return np.concatenate(scores), np.concatenate(labels)

    def validate(self, tables: ShardedTables) -> Evaluation | None:
        if not self._setting.prepared.shards["valid"]:
            return None
        scores, labels = zip(*self._setting.gathered(self.scores(tables)), strict=True)
        return evaluate_scores(self._schema.task, np.concatenate(scores), np.concatenate(labels))
