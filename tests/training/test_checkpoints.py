"""A checkpoint is whole, or is refused."""

import shutil
import sys
from dataclasses import replace

import pytest

from recommender.errors import ShardrecError
from tests.support import shop
from tests.support.jobs import CPU, Home, fit, with_workers
from tests.support.ranks import on_ranks
from training.fit.trainer import Trainer
from training.job_folder import JobFolder

pytestmark = pytest.mark.slow

JOB = shop.but(shop.CLICKS, train={"epochs": 1, "batch_size": 2048})


@pytest.fixture(scope="module", params=["table_wise", "row_wise", "column_wise"])
def saved_by_two(request, tmp_path_factory, data):
    home = Home(tmp_path_factory.mktemp("checkpoints"), data)
    on_ranks(2, fit, run := home.prepare(JOB | {"tables": {"sharding": request.param}}, 2))
    return run


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("tables-0.safetensors", "remove"),
        ("tables-1.safetensors", "remove"),
        ("tables-1.safetensors", "cut"),
        ("tables-1.safetensors", "twin"),
        ("network.safetensors", "cut"),
        ("state.json", "remove"),
    ],
)
def test_a_checkpoint_that_lacks_a_part_is_neither_resumed_nor_exported(
    saved_by_two, tmp_path, name, harm
):
    folder = JobFolder(shutil.copytree(saved_by_two.folder.path, tmp_path / "jobs" / "copy"))
    run = replace(with_workers(saved_by_two, 1), folder=folder)
    path = run.folder.latest_checkpoint() / name
    if harm == "remove":
        path.unlink()
    elif harm == "cut":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        shutil.copy(path.with_name("tables-0.safetensors"), path)

    message = f"{run.folder.latest_checkpoint().name} is damaged: .*resume the job"
    with pytest.raises(ShardrecError, match=message):
        on_ranks(1, Trainer, run, CPU)
    with pytest.raises(ShardrecError, match=message):
        Home(tmp_path, tmp_path).finish(run)


def folders_written_to(run):
    paths = []
    sys.addaudithook(lambda event, arguments: event == "open" and paths.append(str(arguments[0])))
    fit(run)
    return list(dict.fromkeys(path.split("/")[-2] for path in paths if "/tables-" in path))


def test_each_save_has_a_folder_of_its_own_that_all_workers_share(home):
    run = home.prepare(shop.but(JOB, train={"epochs": 3}), 2)
    first, second = on_ranks(2, folders_written_to, run)
    assert len(first) == 3 and first == second
    assert all(path.name.startswith("step-") for path in run.folder.checkpoints.iterdir())
