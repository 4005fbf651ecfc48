"""The retrieval task. Users and candidate items share one lookup: users first, then items."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from embeddings.keys import mix
from embeddings.serve.topk import BLOCK, exact_top_k
from embeddings.train.sharded import ShardedTables
from recommender.data.rows import EncodedRows
from recommender.features.encoding import NumberScaler
from recommender.features.schema import slots_of
from recommender.models.two_tower.network import TwoTower
from recommender.models.two_tower.retrieval_examples import EVALUATED_USERS, MAX_TARGETS
from recommender.models.two_tower.softmax import sampled_softmax
from recommender.store import layout
from recommender.store.catalogue import Histories, SplitPart
from training.evaluate.metrics import TOP, Evaluation, evaluate_rankings
from training.fit.context import Batch, Setting
from training.fit.stream import PLACE
from training.prepare import prepared
from training.settings import NEGATIVES

_MAX_HISTORY = 2048
_POPULARITY_POWER = 0.5
# A user's rows count for less the more there are, as metrics weigh all users alike.
_ACTIVITY_POWER = 0.25
_USERS_AT_ONCE = 1024


class Retrieval:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._schema = setting, (schema := setting.schema)
        assert isinstance(setting.network, TwoTower)
        self._towers = setting.network
        folder = setting.run.prepared
        self._histories = Histories(folder / prepared.KEPT / layout.HISTORIES)
        self._items = EncodedRows.load(folder / prepared.ITEMS)
        self._item_rows = self._items.bags[str(schema.item)].ids
        self._user_scaler, self._item_scaler = map(
            NumberScaler, (schema.row_features, schema.item_features)
        )
        self._weights = None
        if setting.run.spec.weight:
            self._weights = np.memmap(folder / prepared.PAIR_WEIGHTS, np.float32, "r")
        self._trained = np.flatnonzero(self._items[prepared.ITEM_COUNTS])
        odds = self._items[prepared.ITEM_COUNTS][self._trained] ** _POPULARITY_POWER
        self._cumulative = odds.cumsum() / odds.sum()
        self._chance = -np.expm1(-NEGATIVES * odds / odds.sum())
        self._usual_history = setting.prepared.rows.train / self._trained_users()
        most = min(len(self._trained), NEGATIVES + setting.train.share * MAX_TARGETS)
        self._size = setting.train.share + most

    def _trained_users(self) -> int:
        histories = self._histories
        return int((histories.parts[histories.offsets[:-1]] == SplitPart.TRAIN).sum())

    def batches(self, epoch: int, skip: int) -> Iterator[Batch]:
        setting, slots = self._setting, slots_of(self._schema.row_features)

        def ready(rows: EncodedRows) -> EncodedRows:
            bags, rarity = setting.with_id_dropout(rows, slots, rows[PLACE], epoch)
            decay = rarity * rows["targets"][:, None].astype(np.float32) * setting.recipe.l2
            return EncodedRows(rows.size, bags, rows.arrays | {"decay": decay})

        for step, rows in enumerate(
            setting.train.batches([setting.seed, epoch], skip, ready), skip
        ):
            yield self._batch(rows, epoch, step)

    def _negatives(self, epoch: int, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Catalogue positions, the same on every worker, and the chance that each had."""
        if len(self._trained) <= NEGATIVES:
            return self._trained, np.ones(len(self._trained))
        draws = np.random.default_rng([self._setting.seed, epoch, step]).random(NEGATIVES)
        drawn = np.unique(self._cumulative[:-1].searchsorted(draws))
        return self._trained[drawn], self._chance[drawn]

    def _draw(self, rows: EncodedRows, epoch: int) -> tuple[Bags, Bags, np.ndarray]:
        """As places in the histories: each visit's targets and history, and what is shown."""
        salt = self._setting.seed * 1_000_003 + epoch
        names = mix(rows[PLACE], salt).view(np.int64)
        turns = Bags.ranges(np.zeros(rows.size, np.int64), rows["targets"])
        visit = turns.owners
        picks = mix(names[visit] + turns.ids) % rows["group_size"][visit].astype(np.uint64)
        targets = turns.with_ids(rows["group_start"][visit] + picks.astype(np.int64))
        sizes = np.minimum(rows["history_size"], _MAX_HISTORY)
        starts = rows["history_start"] + names % (rows["history_size"] - sizes + 1)
        history = Bags.ranges(starts, sizes)
        assert history.offsets is not None
        inside = targets.ids - starts[visit]
        shown = np.ones(len(history.ids), bool)
        shown[(history.offsets[visit] + inside)[(inside >= 0) & (inside < sizes[visit])]] = False
        return targets, history, shown

    def _batch(self, rows: EncodedRows, epoch: int, step: int) -> Batch:
        setting, items = self._setting, self._histories.items
        targets, history, shown = self._draw(rows, epoch)
        wanted, had = items[targets.ids], items[history.ids]
        negatives, chance = self._negatives(epoch, step)
        candidates = (
            negatives if len(negatives) == len(self._trained) else np.union1d(negatives, wanted)
        )
        column = np.full(len(self._item_rows), -1, np.int32)
        column[candidates] = np.arange(len(candidates))
        log_chance = np.full(len(candidates), np.inf, np.float32)
        log_chance[column[negatives]] = np.log(chance)

        slots, described = slots_of(self._schema.item_features), self._items.take(candidates)
        keys = setting.vocabulary.keys(self._schema.history_slot.table)[self._item_rows[candidates]]
        item_bags, rarity = setting.with_id_dropout(described, slots, keys, epoch << 32 | step)
        # An item's weight decay for an epoch is spread over the steps that draw it.
        share = np.exp(-log_chance) / (setting.train.steps * setting.workers)
        item_decay = rarity * (described[prepared.ITEM_COUNTS] * share)[:, None] * setting.recipe.l2
        decay = np.zeros((rows.size + len(candidates), len(self._schema.slots)), np.float32)
        decay[: rows.size, : rows["decay"].shape[1]] = rows["decay"]
        decay[rows.size :, -len(slots) :] = item_decay

        weights = (rows["history_size"] / self._usual_history)[targets.owners] ** -_ACTIVITY_POWER
        if self._weights is not None:
            weights *= self._weights[targets.ids] / setting.prepared.weight_mean
        known = column[had] >= 0
        arrays = {
            "item numbers": self._item_scaler(described["numbers"]),
            "log chance": log_chance,
            "known users": np.append(history.owners[known], targets.owners),
            "known items": np.append(column[had][known], column[wanted]),
            "target users": targets.owners,
            "target items": column[wanted],
            "target weights": weights.astype(np.float32),
        }
        bags = self._stacked(rows, history.with_ids(had).where(shown), item_bags)
        return Batch(bags, self._size, decay, rows.adding(**arrays))

    def _stacked(
        self, users: EncodedRows, history: Bags, items: dict[str, Bags]
    ) -> dict[str, Bags]:
        pooled = history.with_ids(self._item_rows[history.ids]).or_else(0)
        none = Bags(np.empty(0, np.int32), np.zeros(users.size + 1, np.int64))
        below = {name: Bags.concat([none, own]) for name, own in items.items()}
        return users.bags | {self._schema.history_slot.name: pooled} | below

    def _users(self, pooled: Tensor, rows: EncodedRows) -> Tensor:
        pooled = self._towers.with_unit_history(pooled[: rows.size, : self._towers.user_width])
        return self._towers.users(pooled, self._setting.tensor(self._user_scaler(rows["numbers"])))

    def loss(self, batch: Batch, pooled: Tensor, epoch: int) -> Tensor:
        rows, tensor = batch.rows, self._setting.tensor
        users = self._setting.with_dropout(self._users(pooled, rows), rows, epoch)
        described = pooled[rows.size : len(batch.decay), self._towers.user_width :]
        items = self._towers.item(described, tensor(rows["item numbers"]))
        losses = sampled_softmax(
            users @ items.T,
            tensor(rows["log chance"]),
            (tensor(rows["known users"]), tensor(rows["known items"])),
            (tensor(rows["target users"]), tensor(rows["target items"])),
            self._setting.run.spec.train.hard_negatives,
        )
        return losses @ tensor(rows["target weights"])

    @torch.no_grad()
    def validate(self, tables: ShardedTables) -> Evaluation | None:
        setting, histories = self._setting, self._histories
        if not setting.prepared.shards["valid"]:
            return None
        stream, vectors, asked = setting.stream("valid", _USERS_AT_ONCE), [], []
        no_items = self._items.slice(0, 0).bags
        for _, rows in zip(
            range(-(-EVALUATED_USERS // _USERS_AT_ONCE)), stream.batches(), strict=False
        ):
            rows = rows.slice(0, int((rows[PLACE] < EVALUATED_USERS).sum()))
            asked.append(histories.find(rows["user"]))
            bags = self._stacked(rows, histories.of(asked[-1], last=SplitPart.PAST), no_items)
            vectors.append(self._users(tables.read(bags, stream.share), rows).cpu().numpy())
        users = np.concatenate(asked)
        positions = np.flatnonzero(self._items[prepared.ITEM_PARTS] <= SplitPart.VALID)
        blocks = self._item_blocks(tables, positions, rows.slice(0, 0))
        top, _ = exact_top_k(
            np.concatenate(vectors), blocks, TOP, histories.of(users, last=SplitPart.PAST)
        )
        top, users = map(np.concatenate, zip(*setting.gathered((top, users)), strict=True))
        return evaluate_rankings(
            top, histories.of(users, SplitPart.VALID, SplitPart.VALID), len(positions)
        )

    def _item_blocks(
        self, tables: ShardedTables, positions: np.ndarray, no_users: EncodedRows
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(positions), BLOCK):
            items = self._items.take(block := positions[start : start + BLOCK])
            pooled = tables.read(self._stacked(no_users, Bags.of([]), items.bags), items.size)
            numbers = self._setting.tensor(self._item_scaler(items["numbers"]))
            vectors = self._towers.item(pooled[:, self._towers.user_width :], numbers)
            yield block, vectors.cpu().numpy()
