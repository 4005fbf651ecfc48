import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from recommender.errors import ConflictError, NotFoundError, ShardrecError
from recommender.store import layout
from recommender.store.layout import MANIFEST
from recommender.store.manifest import DamagedError, Manifest
from service.jobs.store import JobStore

# Dies, as by SIGKILL, at its Nth call that opens, renames or makes a file.
PUBLISHER = """
import os, shutil, signal, sys
from pathlib import Path
from recommender.store.manifest import Manifest
from service.home import Home
from service.registry.versions import Registry

registry = Registry(Home(Path(sys.argv[1])))
manifest = Manifest.read(source := registry.folder("clicks", 1))
for allowed in range(1000):
    job = f"job{allowed}"
    shutil.copytree(source, registry.staging(job), ignore=shutil.ignore_patterns("manifest.json"))
    if not os.fork():
        calls = iter(range(allowed))
        sys.addaudithook(lambda event, _: event in ("open", "os.rename", "os.mkdir")
            and next(calls, None) is None and os.kill(os.getpid(), signal.SIGKILL))
        registry.promote("clicks", registry.publish(job, manifest, registry.staging(job)).version)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    Manifest.read(live := registry.folder("clicks")).verify(live, source=True)
    print(status)
    if not status:
        break
"""


def test_a_kill_at_any_point_of_publishing_leaves_the_registry_whole(copied):
    done = subprocess.run(
        [sys.executable, "-c", PUBLISHER, copied.path], capture_output=True, text=True, check=True
    )
    *killed, last = map(int, done.stdout.split())
    assert last == 0 and len(killed) > 20 and set(killed) == {-signal.SIGKILL}
    model = copied.registry.model("clicks")
    assert not model.damaged and len({result.job for result in model.versions}) == len(
        model.versions
    )
    for result in model.versions:
        Manifest.read(folder := copied.registry.folder("clicks", result.version)).verify(
            folder, True
        )


def test_numbers_are_never_reused_and_the_live_version_stays(copied):
    copied.registry.delete("clicks", 2)
    with pytest.raises(ConflictError, match="is live"):
        copied.registry.delete("clicks", 1)
    assert copied.export("clicks").version == 3


def test_rollback_goes_to_what_was_live_not_to_the_number_before(copied):
    copied.export("clicks")
    copied.registry.rollback("clicks")
    assert copied.registry.live("clicks") == 1
    with pytest.raises(ConflictError, match="no earlier"):
        copied.registry.rollback("clicks")


def test_a_change_that_rests_on_an_old_revision_does_nothing(copied):
    registry = copied.registry
    registry.promote("clicks", 2)
    copied.export("clicks")
    moves = [
        lambda: registry.delete("clicks", 2),  # where a rollback would have gone
        lambda: registry.split_traffic("clicks", {1: 0.5, 3: 0.5}),
        lambda: registry.promote("clicks", 1),
    ]
    changes = [
        lambda revision: registry.promote("clicks", 3, revision=revision),
        lambda revision: registry.rollback("clicks", revision),
        lambda revision: registry.split_traffic("clicks", {1: 0.1, 3: 0.9}, revision),
        lambda revision: registry.end_split("clicks", revision),
    ]
    for move in moves:
        seen = registry.model("clicks").revision
        move()
        moved = registry.model("clicks")
        for change in changes:
            with pytest.raises(ConflictError, match="changed meanwhile"):
                change(seen)
        assert registry.model("clicks") == moved
    registry.rollback("clicks", moved.revision)
    assert registry.live("clicks") == moved.previous == 3


@pytest.mark.parametrize("name", ["..", "../models/clicks", "/", ".staging", "clicks/1", "a\x00"])
def test_a_name_cannot_leave_the_models_folder(trained, name):
    with pytest.raises(NotFoundError):
        trained.registry.model(name)


@pytest.mark.parametrize("name", [layout.TABLES, layout.NETWORK, layout.side(0), MANIFEST])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_a_damaged_version_is_not_promoted(copied, name, harm):
    (path,) = copied.registry.folder("clicks", 2).rglob(name)
    raw = bytearray(path.read_bytes())
    # The manifest's middle may be the last digit of a float, which a flip leaves the same number.
    raw[raw.index(b"clicks") if name == MANIFEST else len(raw) // 2] ^= 1
    path.unlink()
    if harm != "remove":
        path.write_bytes(raw if harm == "flip" else raw[:10])
    with pytest.raises(DamagedError, match="Version 2 of clicks is damaged"):
        copied.registry.promote("clicks", 2)
    assert copied.registry.live("clicks") == 1


def test_serving_needs_no_source_files(copied):
    for folder in (copied.registry.folder("buys"), copied.component("buys")):
        shutil.rmtree(folder / layout.SOURCE)
    assert copied.load("buys").warmed().version == 1


def test_newer_formats_are_refused_by_name(copied):
    path = copied.registry.folder("clicks") / MANIFEST
    path.unlink()
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(DamagedError, match="format_version 99"):
        copied.load("clicks")
    with JobStore(copied.state).database.writing() as connection:
        connection.exec_driver_sql("UPDATE shardrec_job_schema SET version = 99")
    with pytest.raises(ShardrecError, match="schema version 99"):
        JobStore(copied.state).counts()


def test_nothing_is_stored_as_a_pickle(trained):
    suffixes = {
        os.path.splitext(name)[1]
        for _, _, names in os.walk(trained.registry.root)
        for name in names
    }
    assert suffixes == {"", ".json", ".safetensors", ".parquet"}


def test_a_versions_files_are_read_only_and_it_can_still_be_exported_and_deleted(copied):
    folder = copied.registry.folder("buys", copied.export("buys", promote=False).version)
    modes = {path.stat().st_mode & 0o222 for path in folder.rglob("*") if path.is_file()}
    assert modes == {0} and folder.stat().st_mode & 0o200
    copied.registry.delete("buys", 2)
    assert not folder.exists()


@pytest.mark.parametrize("text", ["", "{", "[]", '{"version": Infinity, "before": []}'])
def test_a_damaged_pointer_or_counter_harms_only_itself(copied, text):
    for name in ("live", "last"):
        (copied.registry.root / "clicks" / name).write_text(text)
    model = copied.registry.model("clicks")
    assert model.live is None and len(model.versions) == 2 and "pointer" in model.damaged["live"]
    assert copied.export("clicks", 1).version == 3 == copied.registry.live("clicks")
