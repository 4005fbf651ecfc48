"""What keeps a version small and its lists quick, against the plain forms of the same things."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from embeddings.bags import Bags
from embeddings.keys import keys_of
from embeddings.tensorfile import TensorFile
from recommender.inference.query import ItemQuery, UserQuery
from recommender.log.coded_array import CodedArray, Dictionary
from recommender.log.counts import DecayedCounts, RunningCounts
from recommender.log.pair_counts import PairCounts
from recommender.models.blend.ranker_fit import _losses
from recommender.store import layout
from service.cli import show
from tests.support import shop
from tests.support.live import LATER, Live

LOG = {"name": "m", "task": "retrieval", "user": "user", "item": "item", "time": "at"}
LOG |= {"data": {"train": "log.csv"}}


@pytest.mark.parametrize("by", ["time", "random"])
def test_coded_histories_hold_every_event_in_order(here, by):
    random = np.random.default_rng(0)
    user, day = np.divmod(np.arange(300 * 20), 20)
    log = pd.DataFrame({"user": user, "item": (user + 7 * day) % 400, "at": 86400 * (20_000 + day)})
    log["kind"] = random.choice(["view", "buy"], len(log))
    log.sample(frac=1, random_state=0).to_csv(here.data / "log.csv", index=False)
    job = shop.but(LOG, data={"split": {"by": by}}, model={"type": "linear"})
    here.train(job | {"event": {"column": "kind", "weights": {"view": 1, "buy": 5}}})

    data = here.load("m").served.data
    stored = data.histories
    assert all(isinstance(each, CodedArray) for each in (stored.items, stored.times, stored.types))
    assert ("chronology" in stored.file) == (by == "random")
    entries = stored.entries(stored.find(keys_of(range(300)))).ids
    assert data.catalogue.ids(stored.items[entries]) == log.item.astype(str).tolist()
    assert stored.times[entries].tolist() == log["at"].tolist()
    assert stored.types[entries].tolist() == keys_of(log.kind.tolist()).tolist()
    assert stored.weights[entries].tolist() == log.kind.map({"view": 1, "buy": 5}).tolist()


def test_a_column_is_coded_only_where_that_saves_space():
    def code_type(values, entries):
        dictionary = Dictionary(np.float64)
        for block in np.array_split(np.append(np.arange(values - 1), [np.nan] * 5), 4):
            dictionary.add(block)
        return dictionary.code_type(entries)

    sizes = [(256, 10**4), (257, 10**4), (65_536, 10**6), (65_537, 10**9), (1000, 1200)]
    assert [code_type(*each) for each in sizes] == [np.uint8, np.uint16, np.uint16, None, None]


def test_the_summary_counts_every_byte_that_serving_reads(blended, capsys):
    result, folder = blended.registry.version("next", 1), blended.registry.folder("next")
    names = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
    read = [name for name in names if layout.is_for_serving(name) and name != layout.MANIFEST]
    assert result.size == sum((folder / name).stat().st_size for name in read)
    assert set(result.served_bytes) == {"sequence", "linear", "blend", "histories", "other"}
    show.version(result, as_json=False)
    assert "Serving reads" in capsys.readouterr().out


def test_only_the_strongest_counts_stay():
    counts = PairCounts(1.0).with_pairs(
        *np.array([[0, 0, 1, 2, 2], [5, 6, 5, 7, 8], [4, 1, 1, 3, 1]])
    )
    stored = PairCounts.from_tensors(counts.strongest(3).tensors("a"), "a", 1.0)
    rows = stored.rows(np.arange(3))
    assert (rows.lengths.tolist(), rows.ids.tolist()) == ([1, 0, 1], [5, 7])
    assert counts.strongest(5) is counts


@pytest.mark.slow
def test_a_blend_stores_few_links_if_it_can_do_without_them(here, monkeypatch):
    monkeypatch.setattr("recommender.models.blend.family._FEW_LINKS", 50)
    monkeypatch.setattr("recommender.models.blend.fit.LEAST_JUDGING_USERS", 100)
    shop.walks().to_csv(here.data / "log.csv", index=False)
    job = LOG | {"model": {"dim": 8, "blocks": 1}, "train": {"epochs": 1}}

    def links(**export):
        version = here.train(job | {"export": export}).version
        blend = here.registry.folder("m", version) / "components/blend/blend.safetensors"
        return len(TensorFile(blend)["links/follows/items"])

    assert links(max_drop=1) <= 50 < 300 < links() == links(max_drop=1, keep=1)


def test_running_counts_equal_those_that_are_decayed_item_by_item():
    random, lives = np.random.default_rng(0), [10.0, 1000.0]
    running, plain = RunningCounts.zeros(lives), DecayedCounts.zeros(lives, 30)
    for seconds in (0, 5, 2000, 1, 10**6, 3):  # the long ones fold the scales into the sums
        events = (random.integers(30, size=20), 9 * random.random(20), np.ones((3, 20)))
        running = running.aged(seconds).with_events(*events, 30)
        plain = plain.aged(seconds).with_events(*events)
        np.testing.assert_allclose(running.whole.rows, plain.rows, atol=1e-5)
        assert running.row(1).total == pytest.approx(plain.rows[1].sum())


def test_a_state_in_use_is_not_thrown_off_by_the_first_event_after_a_quiet_night():
    event = (np.array([0]), np.zeros(1), np.ones((2, 1)), 1)
    served = RunningCounts.zeros([300.0]).with_events(*event)
    served.aged(12 * 3600).with_events(*event)
    assert served.whole.rows.tolist() == [[1], [1]]


def test_a_large_catalogue_s_lazy_counts_give_the_lists_of_a_small_one_s(shop_home, monkeypatch):
    users = ("u1", "u2", "v3", "nobody")
    small = Live(shop_home, "next")
    small.item("new", tags="g1|t1", price=3)
    large = Live(shop_home, "next")
    for day in range(5):
        for visitor in range(10):
            small.had(f"v{visitor}", f"i{150 + day}", "new", time=LATER + 86400 * day)
        with monkeypatch.context() as patch:
            for module in ("log.item_array", "models.blend.counts"):
                patch.setattr(f"recommender.{module}.FEW_ITEMS", 0)
            for module in ("models.sources", "models.blend.counts"):
                patch.setattr(f"recommender.{module}.LEADING_ITEMS", 64)
            large.follow()
            lazy = [large.recommend(user, k=20) for user in users]
        for user, ours in zip(users, lazy, strict=True):
            plain = small.recommend(user, k=20)
            assert (ours.ids, ours.scores) == (plain.ids, pytest.approx(plain.scores, abs=1e-3))


def test_the_ranker_s_loss_has_the_values_and_gradients_of_a_softmax_for_each_list():
    random = np.random.default_rng(0)
    rows = Bags.ranges(np.array([0, 4, 5]), np.array([4, 1, 6]))
    is_wanted, is_seen = random.random((2, 11)) < 0.5
    scores = torch.randn(11, 3, requires_grad=True)

    def plain(user):
        loss = scores.new_zeros(3)
        for among in (rows.owners == user, (rows.owners == user) & ~is_seen):
            hits = scores[among].log_softmax(0)[is_wanted[among]]
            loss = loss - hits.sum(0) / max(1, len(hits)) ** 0.5
        return loss

    ours, theirs = _losses(scores, rows, is_wanted, is_seen), torch.stack([*map(plain, range(3))])
    torch.testing.assert_close(ours.float(), theirs)
    weights = torch.rand(3, 3)
    gradients = (torch.autograd.grad((each * weights).sum(), scores) for each in (ours, theirs))
    torch.testing.assert_close(*gradients)


def test_a_batch_of_calls_gets_each_call_s_own_list(blended):
    recommender = blended.load("next").recommender
    users = [UserQuery(f"u{number}") for number in (1, 2, 3, 1)] + [UserQuery("nobody")]
    queries = [ItemQuery(k) for k in (3, 10, 1, 100, 5)]
    batch = recommender.recommend_batch(list(zip(users, queries, strict=True)))
    assert [each.ids for each in batch] == [
        recommender.recommend(*call).ids for call in zip(users, queries, strict=True)
    ]


@pytest.mark.parametrize(("name", "has_cache"), [("clicks", True), ("next", False)])
def test_the_loops_are_compiled_before_the_first_request(shop_home, name, has_cache):
    """Without a cache, Numba has only a locator that finds no folder, as on a read-only disk."""
    code = """
import sys, pathlib
from service.registry.loaded import LoadedModel
model = LoadedModel(pathlib.Path(sys.argv[1])).warmed()
from numba.core.event import install_recorder
from recommender.inference.query import ItemQuery, UserQuery
assert "recommender.models.kernels" in sys.modules
with install_recorder("numba:compile") as compiles:
    assert model.recommender.together(["i1"], ItemQuery(200)).ids
    assert model.recommender.recommend(UserQuery("u1"), ItemQuery()).ids
assert not compiles.buffer
"""
    variables = {} if has_cache else {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    command = [sys.executable, "-c", code, shop_home.registry.folder(name)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
