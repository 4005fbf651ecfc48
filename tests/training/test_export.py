import pytest

from tests.support import shop
from tests.support.jobs import Home
from training.evaluate.compare import is_better


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """With enough validation rows to judge by."""
    folder = tmp_path_factory.mktemp("large")
    shop.log(60_000, users=1500).to_csv(folder / "log.csv", index=False)
    home = Home(folder / "home", folder)
    home.train(
        shop.CLICKS | {"data": {"train": "log.csv", "split": {"valid": 0.25}}, "features": {}}
    )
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


def test_curvature_predicts_the_loss_and_lessens_it(large):
    rises = {}
    for method in ("hessian", "plain"):
        found = large.export("clicks", 1, bits=2, keep=1, method=method).metrics
        rises[method] = found["served"]["valid"]["logloss"] - found["fp32"]["valid"]["logloss"]
    assert rises["hessian"] < rises["plain"] / 2
    trials = large.registry.version("clicks", 1).compression.trials
    assert min(trials, key=lambda trial: trial.bytes).predicted_loss == max(
        t.predicted_loss for t in trials
    )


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
def test_versions_are_compared_on_the_same_rows(copied, tmp_path, name):
    good = copied.registry.folder(name)
    bad = copied.registry.folder(name, copied.export(name, bits=2, keep=0).version)
    manifest = copied.load(name, 1).manifest
    assert [
        is_better(a, manifest, b, tmp_path)[0] for a, b in ((good, bad), (bad, good), (good, good))
    ] == [True, False, False]
