import numpy as np
import pandas as pd
import pytest

from embeddings.serve.topk import EXACT_LIMIT
from embeddings.tensorfile import TensorFile
from recommender.config.job import Export
from recommender.inference.predict import Predictor
from recommender.inference.query import ItemQuery, UserQuery
from recommender.store import layout
from recommender.store.version import StoredVersion
from service.cli import show
from tests.support import shop
from tests.support.jobs import Home
from training.evaluate.promotion.gate import decide
from training.export.full_model import FullModel
from training.export.pareto import table_choices
from training.export.source import compressible_family


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """With enough validation rows to judge by."""
    folder = tmp_path_factory.mktemp("large")
    shop.log(60_000, users=1500).to_csv(folder / "log.csv", index=False)
    home = Home(folder / "home", folder)
    data = {"train": "log.csv", "split": {"valid": 0.25}}
    home.train(shop.CLICKS | {"data": data, "features": {}, "model": {"linear": False}})
    return home


def test_auto_takes_the_smallest_setting_that_passed(large):
    result = large.registry.version("clicks", 1)
    report = result.compression
    passed = [trial for trial in report.trials if trial.accepted]
    assert 0 < len(passed) < len(report.trials) <= 8
    assert all(trial.drop + trial.standard_error <= report.max_drop == 0.0005 for trial in passed)
    chosen = min(passed, key=lambda trial: trial.bytes)
    assert report.bytes == chosen.bytes == sum(t.bytes + t.remap_bytes for t in result.tables)
    assert result.metrics["served"]["valid"]["auc"] == pytest.approx(chosen.metric, abs=1e-9)


def test_a_larger_budget_buys_fewer_bytes_but_log_loss_still_binds(large):
    tight, loose = (large.export("clicks", 1, max_drop=drop) for drop in (0, 0.5))
    assert loose.compression.bytes < tight.compression.bytes
    full, served = (loose.metrics[model]["valid"]["logloss"] for model in ("fp32", "served"))
    assert served <= full * 1.005 and loose.parent == 1


def test_a_perfect_hash_changes_no_score_and_saves_what_the_summary_said(large, monkeypatch):
    monkeypatch.setattr("training.export.compressor._LEAST_SAVED_BYTES", 1000)
    rows = [{"user": f"u{n}", "item": f"i{n % 200}"} for n in range(1600)]
    results, predictions = [], []
    for remap in ("hashmap", "perfect"):
        results.append(large.export("clicks", 1, bits=4, keep=0.8, remap=remap))
        predictions.append(large.load("clicks").predictor.predict(rows))
    before, after = (result.compression for result in results)
    assert predictions[0] == predictions[1] and results[0].metrics == results[1].metrics
    assert any(predictions[1].pruned) and any(predictions[1].unknown)
    assert (after.remap, after.perfect_saves) == ("perfect", None)
    assert before.bytes - after.bytes == before.perfect_saves


def test_auto_counts_the_bytes_of_a_perfect_hash(large):
    result = large.export("clicks", 1, remap="perfect")
    chosen = min(trial.bytes for trial in result.compression.trials if trial.accepted)
    stored = TensorFile(large.component("clicks", result.version) / layout.TABLES)
    maps = sum(stored[name].nbytes for name in stored if name.startswith("perfect/"))
    assert chosen == result.compression.bytes == maps + sum(t.bytes for t in result.tables)
    assert chosen < 0.75 * large.registry.version("clicks", 1).compression.bytes


def test_fewer_columns_are_counted_told_and_kept_by_a_refit(here, capsys):
    shop.log(6000, users=2000).to_csv(here.data / "many.csv", index=False)
    result = here.train(shop.but(shop.NARROW, train={"refit": True}))
    users, items = result.tables
    chosen = min((t for t in result.compression.trials if t.accepted), key=lambda t: t.bytes)
    assert result.split.refit and chosen.columns == {"user": users.narrowed.columns}
    assert items.narrowed is None  # too small to gain by it

    stored = TensorFile(here.component("narrow", 1) / layout.TABLES)
    counted = sum(stored[name].nbytes for name in stored if not name.startswith("pruned/"))
    assert 0 <= counted - result.compression.bytes < 48  # three tables are padded
    rows = [{"user": user, "item": "i1"} for user in pd.read_csv(here.data / "many.csv").user]
    prediction = here.load("narrow").predictor.predict(rows)
    assert not any(prediction.unknown) and 0 < sum(map(bool, prediction.pruned)) < len(rows) / 10
    show.version(result, as_json=False)
    assert f"in {users.narrowed.columns} columns" in capsys.readouterr().out


def test_curvature_lessens_the_loss(large):
    rises = {}
    for method in ("hessian", "plain"):
        metrics = large.export("clicks", 1, bits=2, keep=1, method=method).metrics
        rises[method] = metrics["served"]["valid"]["logloss"] - metrics["fp32"]["valid"]["logloss"]
    assert rises["hessian"] < rises["plain"] / 2


@pytest.mark.parametrize(
    ("bits", "keep", "least", "most"),
    [(2, 1, 0.9, 1.1), (4, 1, 0.9, 1.1), (32, 0.9, 0.4, 2.5), (4, 0.5, 0.4, 2.5)],
)
def test_the_predicted_loss_against_the_measured_one(large, tmp_path, bits, keep, least, most):
    """The rise in log loss, with the fp32 probabilities as labels, which have no noise.

    Pruning moves a row too far for a second-order estimate, so its prediction is rougher.
    """
    model = large.load("clicks", 1)
    family = compressible_family(model.manifest)
    full = FullModel(family, model.served.data, large.component("clicks", 1), tmp_path, None)
    choices = [table_choices(table, Export(bits=bits, keep=keep)) for table in full.tables]
    predicted = sum(choice.loss for (choice,) in choices)

    rows = pd.read_parquet(model.folder / layout.held_out("valid")).to_dict("records")
    large.export("clicks", 1, bits=bits, keep=keep)
    before = np.array(Predictor(full.served()).predict(rows).scores)
    after = np.array(large.load("clicks").predictor.predict(rows).scores)
    rises = before * np.log(before / after) + (1 - before) * np.log((1 - before) / (1 - after))
    assert least < predicted / rises.mean() < most


@pytest.mark.parametrize(
    ("job", "metric", "sign"),
    [(shop.STARS, "rmse", -1), (shop.BUYS, "ndcg@10", 1)],
    ids=["regression", "retrieval"],
)
def test_auto_keeps_the_budget_of_the_other_tasks(large, job, metric, sign):
    data = {"train": "log.csv", "split": {"valid": 0.25}, "filter": job["data"].get("filter", [])}
    result = large.train(job | {"data": data, "features": {}})
    report = result.compression
    full, served = (result.metrics[model]["valid"][metric] for model in ("fp32", "served"))
    assert report.max_drop == pytest.approx(0.001 * full if metric == "rmse" else 0.001)

    passed = [trial for trial in report.trials if trial.accepted]
    assert 0 < len(passed) < len(report.trials)
    chosen = min(passed, key=lambda trial: trial.bytes)
    assert (report.bytes, served) == (chosen.bytes, pytest.approx(chosen.metric, abs=1e-9))
    assert chosen.drop == pytest.approx(sign * (full - served), abs=1e-9)
    assert chosen.drop + chosen.standard_error <= report.max_drop
    if result.search:
        assert result.search.bits == chosen.bits["item.vectors"]

    failed = [trial for trial in report.trials if not trial.accepted]
    nearest = min(failed, key=lambda trial: trial.drop + trial.standard_error)
    looser = large.export(job["name"], max_drop=1.01 * (nearest.drop + nearest.standard_error))
    assert looser.compression.bytes <= nearest.bytes < report.bytes


def test_a_large_catalogue_is_exported_with_indexes_that_find_the_exact_top(here):
    numbers = np.arange(EXACT_LIMIT + 500)
    random = np.random.default_rng(0)
    items = {"item": [f"i{n}" for n in numbers], "kind": numbers % shop.GROUPS}
    items |= {name: random.integers(300, size=len(numbers)) for name in ("brand", "colour")}
    pd.DataFrame(items).to_csv(here.data / "items.csv", index=False)
    log = shop.log(40_000).query("click == 1")
    spread = log.item.str[1:].astype(int) + shop.ITEMS * random.integers(300, size=len(log))
    log.assign(item="i" + spread.astype(str)).to_csv(here.data / "log.csv", index=False)
    files = {
        "train": "log.csv",
        "split": {"valid": 0},
        "joins": [{"path": "items.csv", "key": "item"}],
    }
    features = dict.fromkeys(("kind", "brand", "colour"), "id")
    search = here.train(
        shop.BUYS | {"data": files, "features": features, "train": {"epochs": 1}}
    ).search
    assert (search.index, search.items) == ("faiss", len(numbers)) and search.recall >= 0.95

    model = here.load("buys")
    vectors = model.served.scorer.weights.item_vectors
    assert set(vectors.indexes) == {"product", "cosine"}

    def lists():
        for_users = [
            model.recommender.recommend(UserQuery(f"u{n}"), ItemQuery()) for n in range(40)
        ]
        similar = [model.recommender.similar(f"i{n}", ItemQuery()) for n in range(40)]
        return np.array([[reply.ids for reply in replies] for replies in (for_users, similar)])

    by_index = lists()
    vectors.indexes.clear()
    recalls = (by_index[..., None] == lists()[:, :, None]).any(axis=3).mean(axis=(1, 2))
    assert (recalls >= 0.9).all()


def test_with_few_validation_rows_auto_abstains_and_says_so(trained):
    result = trained.registry.version("buys", 1)
    assert {(table.bits, table.rows - table.kept) for table in result.tables} == {(8, 0)}
    assert any("Too few validation rows" in note for note in result.notes)


def test_a_version_outlives_the_one_it_was_exported_from(copied):
    copied.registry.promote("clicks", 2)
    copied.registry.delete("clicks", 1)
    assert (
        copied.export("clicks", bits=32, keep=1).metrics["served"]
        == copied.registry.version("clicks", 2).metrics["fp32"]
    )


@pytest.mark.parametrize("name", ["clicks", "buys"])
def test_two_compressions_are_compared_on_the_same_rows(copied, tmp_path, name):
    good = copied.load(name, 1)
    bad = copied.load(name, copied.export(name, bits=2, keep=0).version)
    assert [
        bool(decide(StoredVersion(new.folder), live.folder, False, tmp_path).held)
        for new, live in ((good, bad), (bad, good), (good, good))
    ] == [False, True, False]
