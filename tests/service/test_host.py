"""What a server process holds in memory, and when it lets go."""

import asyncio
import gc
import os
import shutil
import weakref

import numpy as np
import pytest

from embeddings.tensorfile import TensorFile
from recommender.config.filters import Condition
from recommender.errors import NotFoundError, ShardrecError
from recommender.inference.lookup import look_up
from recommender.inference.query import ItemQuery, UserQuery
from recommender.store import layout
from service.api import metrics
from service.registry import host as hosting
from service.registry.host import ModelHost
from service.registry.loaded import LoadedModel
from tests.support.ranks import on_ranks


@pytest.fixture
def host(copied):
    (host := ModelHost(copied.registry)).refresh()
    return host


def get(host, name, version=None):
    return asyncio.run(host.get(name, version))


def exposition(host):
    return metrics.exposition(host, None).decode()


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory")], ids=repr)
def test_a_failure_to_load_is_reported_and_tried_again(host, monkeypatch, caplog, error):
    def fail(_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(LoadedModel, "warmed", fail)
        host.registry.promote("clicks", 2)
        host.refresh()
    assert get(host, "clicks").version == 1
    assert 'shardrec_model_refused{model="clicks"} 1' in exposition(host)
    assert "memory" in caplog.records[-1].fields["reason"]

    monkeypatch.setattr(hosting, "_RETRY_SECONDS", 0)
    host.refresh()
    assert get(host, "clicks").version == 2
    assert 'shardrec_model_refused{model="clicks"} 0' in exposition(host)


@pytest.fixture
def no_collector():
    """The server collects cycles so seldom that a model must be freed without that."""
    gc.disable()
    yield
    gc.enable()


def used(host, name, version=None):
    """A weak reference to the version's tables, after calls that fill its caches."""
    model = get(host, name, version)
    wishes = ItemQuery(filter=[Condition(column="price", at_least=5)])
    model.recommender.recommend(UserQuery("u1"), wishes)
    metrics.count_rows(name, [["user"]])
    return weakref.ref(model.served.scorer.weights.tables)


def test_replaced_deleted_and_removed_versions_are_freed(copied, host, no_collector):
    replaced, deleted, removed = used(host, "buys"), used(host, "clicks", 2), used(host, "stars")
    assert 'model="stars"' in exposition(host)

    copied.export("buys")
    copied.registry.delete("clicks", 2)
    shutil.rmtree(copied.registry.root / "stars")
    host.refresh()
    assert [replaced(), deleted(), removed()] == [None] * 3
    assert 'model="stars"' not in exposition(host)
    with pytest.raises(NotFoundError):
        get(host, "stars")


def test_a_model_that_is_removed_and_made_again_is_the_new_one(copied, host):
    shutil.rmtree(copied.registry.root / "stars")
    shutil.copytree(copied.registry.root / "buys", copied.registry.root / "stars")
    host.refresh()
    assert get(host, "stars").schema.task == "retrieval"


def writable(path):
    path.chmod(0o644)
    return path


def look_up_after_overwriting(folder, byte):
    """As a request does that was under way when the file was written to."""
    served = LoadedModel(folder).served
    slots = TensorFile(
        writable(folder / layout.component("ranking") / layout.TABLES), writable=True
    )["remap"]
    slots.view(np.uint8)[:] = byte
    return look_up(served, "user", [["u1"], ["a stranger"]]).found[1]


@pytest.mark.parametrize("byte", [0, 0x55])
def test_a_probe_ends_in_a_map_that_has_been_overwritten(copied, byte):
    folder = copied.registry.folder("clicks")
    assert on_ranks(1, look_up_after_overwriting, folder, byte, apart=True) == [[False]]


@pytest.mark.parametrize("name", [layout.TABLES, layout.VECTORS, layout.HISTORIES])
def test_a_version_whose_file_is_written_to_is_not_used_until_it_is_mended(host, monkeypatch, name):
    path = writable(next(host.registry.folder("buys").rglob(name)))
    whole = path.read_bytes()
    os.truncate(path, 10)
    for version in (None, 1):
        with pytest.raises(ShardrecError, match=f"{name} fails its checksum"):
            get(host, "buys", version)
    assert 'shardrec_model_refused{model="buys"} 1' in exposition(host)
    assert get(host, "clicks").version == 1

    path.write_bytes(whole)
    monkeypatch.setattr(hosting, "_RETRY_SECONDS", 0)
    assert get(host, "buys").predictor.predict([{}]).scores
