"""A job whose processes share no folder. A folder stands for the bucket: tests/e2e has the real."""

import os
import pickle
import shutil
import time
from contextlib import contextmanager

import numpy as np
import pytest

from embeddings.tables import Hardware
from recommender.errors import InputError, ShardrecError
from recommender.storage.base import FolderStorage
from recommender.storage.cache import Cache, Hold, limit_bytes
from recommender.tasks import Tasks
from service.jobs.work import JobWork
from tests.support import shop
from tests.support.jobs import Home, RanksExecutor, in_many_partitions, with_models_of
from training.ingest.partitions import Partitions
from training.workspace import CopiedWorkspace, Index


@contextmanager
def out_of_sight(*paths):
    for path in paths:
        path.rename(path.with_suffix(".away"))
    try:
        yield
    finally:
        for path in paths:
            path.with_suffix(".away").rename(path)


class FarTasks(Tasks):
    """Each runs on a machine with an empty cache, which sees none of the `hidden` folders."""

    slots = 2

    def __init__(self, workspace, *hidden):
        self._workspace, self._hidden = workspace, hidden

    def stream(self, stage, function, items):
        workspace = self._workspace
        function, items = workspace.dumps(function), list(map(workspace.dumps, items))
        visit = pickle.dumps(workspace.for_tasks())
        shutil.rmtree(workspace.cached)
        for item in items:
            with out_of_sight(*self._hidden), pickle.loads(visit)() as own:
                result = own.dumps(own.loads(function)(own.loads(item)))
                changes = own.changes()
            workspace.add(changes)
            yield workspace.loads(result)


class FarExecutor(RanksExecutor):
    def __init__(self, folder, home):
        super().__init__(folder, Hardware(1, "cpu", 8 << 30))
        self._hidden = (home.path, home.data)

    @contextmanager
    def tasks(self, partitions, in_threads=False):
        yield FarTasks(self._folder.workspace, *self._hidden)


@pytest.mark.parametrize(
    "job",
    [shop.CLICKS, pytest.param(shop.NEXT, marks=pytest.mark.slow)],
    ids=["ranking", "blend"],
)
def test_tasks_that_share_no_folder_make_the_same_version(shop_home, tmp_path, monkeypatch, job):
    in_many_partitions(monkeypatch)
    monkeypatch.setattr("training.ingest.run._SMALL_PARTITIONS", 3)
    job = shop.but(job, train={"warm_start": 1, "epochs": 1})
    copy = with_models_of(tmp_path / "far", shop_home)
    far = Home(copy.path, shutil.copytree(copy.data, tmp_path / "data"))
    expected = shop_home.train(job)

    folder = far.training_folder(job)
    far.registry.root.joinpath(".staging").mkdir(exist_ok=True)
    monkeypatch.setattr("service.registry.versions.Registry.staging", lambda *_: folder.path / "v")
    storage, cache = FolderStorage(tmp_path / "bucket"), Cache(tmp_path / "cache")
    with CopiedWorkspace(folder.path, storage, cache, attaches=True):
        result = JobWork(folder, lambda _: FarExecutor(folder, far)).run()
    assert (result.rows, result.metrics) == (expected.rows, expected.metrics)
    np.testing.assert_equal(far.weights(job["name"]), shop_home.weights(job["name"]))
    assert not any(cache.path.glob("tasks/*"))


@pytest.fixture
def owner(tmp_path):
    storage, cache = FolderStorage(tmp_path / "bucket"), Cache(tmp_path / "cache")
    with CopiedWorkspace(tmp_path / "job", storage, cache) as workspace:
        (workspace.root / "work").mkdir()
        yield workspace


def stored(owner):
    return sorted(path.read_text() for path in owner.root.parent.glob("bucket/blobs/*"))


def write_partition(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"rows {path.parent.name}")


def read_partition(given):
    partitions, number = given
    (file,) = partitions.files(number)
    return file.read_text(), len(list(partitions.folder.rglob("*.partition")))


def test_a_partition_reaches_only_the_task_that_reads_it_and_goes_with_its_folder(owner):
    partitions, tasks = Partitions(owner.root / "work/rows", 3), FarTasks(owner)
    tasks.map("write", write_partition, [partitions.file(number) for number in range(3)])
    assert partitions.file(1).stat().st_size == 0
    assert tasks.map("read", read_partition, [(partitions, 2)]) == [("rows 2", 1)]
    assert read_partition((partitions, 1))[0] == "rows 1"
    shutil.rmtree(partitions.folder)
    owner.save()
    assert stored(owner) == []


def test_what_was_saved_outlasts_later_changes_until_the_next_save(owner, tmp_path):
    file = owner.root / "work/state"
    file.write_text("first")
    owner.save()
    file.unlink()
    file.write_text("second")
    owner.for_tasks()
    owner.restore()
    assert file.read_text() == "first"
    (owner.root / "work").rename(owner.root / "renamed")
    owner.save()
    assert list(Index.saved_in(FolderStorage(tmp_path / "bucket")).files) == ["renamed/state"]


def test_a_damaged_copy_is_fetched_again_and_a_damaged_blob_is_refused(owner, tmp_path):
    file = owner.root / "work/state"
    file.write_text("whole")
    owner.save()
    file.write_text("cut")  # and with it the cache's link
    owner.restore()
    assert file.read_text() == "whole"
    (blob,) = tmp_path.glob("bucket/blobs/*")
    blob.write_text("wrong")
    shutil.rmtree(owner.cached)
    with pytest.raises(ShardrecError, match="fails its checksum"):
        owner.restore()


def test_the_cache_drops_the_longest_unused_and_never_what_is_in_use(tmp_path, monkeypatch):
    cache = Cache(tmp_path)
    versions = [tmp_path / f"models/shop/{number}" for number in (1, 2, 3)]
    for age, version in enumerate(reversed(versions), 1):
        version.mkdir(parents=True)
        for name in ("manifest.json", "tables"):
            (version / name).write_bytes(bytes(1000))
        hold = Hold(version)
        os.utime(version, (time.time() - age,) * 2)
    left_over = tmp_path / "tasks/dead"
    left_over.mkdir(parents=True)
    os.utime(left_over, (0, 0))
    monkeypatch.setenv("SHARDREC_CACHE_GB", "0.000002")
    cache.trim()
    assert [(version / "tables").exists() for version in versions] == [True, False, True]
    assert (versions[1] / "manifest.json").exists() and not left_over.exists()
    hold.release()
    monkeypatch.setenv("SHARDREC_CACHE_GB", "0")
    cache.trim()
    assert not any(tmp_path.rglob("tables"))


@pytest.mark.parametrize("given", ["-1", "nan", "inf", "20GB"])
def test_a_bad_limit_is_named(monkeypatch, given):
    monkeypatch.setenv("SHARDREC_CACHE_GB", given)
    with pytest.raises(InputError, match="SHARDREC_CACHE_GB"):
        limit_bytes()
