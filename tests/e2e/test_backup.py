"""Backups of a busy home, the move to a bucket, and a version's way from staging to production."""

import io
import itertools
import json
import os
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from recommender.errors import ConflictError, InputError
from recommender.store import layout
from service.home import Home as State
from service.jobs.queue import JobQueue
from service.registry.versions import Registry
from service.transfer import homes
from tests.support import shop
from tests.support.jobs import Home, copy_of, with_models_of
from tests.support.processes import command, free_port, serving, wait_for
from tests.support.site import files_that_hold, site_of


def replies(server):
    lists = [server.ask("clicks", "recommend", user=user, k=20) for user in ("u1", "u2")]
    return (
        [(each["version"], [item["id"] for item in each["items"]]) for each in lists],
        server.call("GET", "models/clicks/items/i3")["fields"],
        server.call("GET", "models/clicks/users/u1")["history"],
    )


def change(server, step):
    """One write, after which the replies differ."""
    if step % 3 == 0:
        server.ask("clicks", "events", events=[{"user": "u1", "item": f"i{step % 150}"}])
        server.call("PATCH", "models/clicks/items", {"items": []})  # it waits for the log to apply
    elif step % 3 == 1:
        server.call(
            "PATCH", "models/clicks/items", {"items": [{"id": "i3", "fields": {"price": step}}]}
        )
    else:
        server.call("PUT", "models/clicks/live", {"version": 1 + step % 2})


@pytest.mark.parametrize("where", ["folder", "bucket"])
def test_twenty_backups_under_writes_each_restore_a_moment_of_the_home(
    copied, tmp_path, request, where
):
    settings = request.getfixturevalue("bucket") if where == "bucket" else {}
    state = State(copied.path)
    if settings:
        command(copied, "migrate", f"--data-root={copied.data}", **settings)
        state = State(
            tmp_path / "cache",
            settings["SHARDREC_DATABASE_URL"],
            settings["SHARDREC_STORAGE_URL"][5:],
        )
    stop = threading.Event()
    # With a cluster that is not there, jobs wait, and are written to as they are cancelled.
    with serving(copied, f"--ray-address=http://127.0.0.1:{free_port()}", **settings) as server:
        seen = [replies(server)]

        def write():
            for step in itertools.takewhile(lambda _: not stop.wait(0.05), range(10_000)):
                change(server, step)
                seen.append(replies(server))

        def write_elsewhere():
            id = server.call("POST", "models/stars/export", status=202)["id"]
            for step in itertools.takewhile(lambda _: not stop.wait(0.1), range(10_000)):
                server.call("POST", f"jobs/{id}/{'resume' if step % 2 else 'cancel'}")
                server.ask("buys", "events", events=[{"user": step, "item": n} for n in range(20)])

        spans = []
        with ThreadPoolExecutor(2) as pool:
            writers = [pool.submit(work) for work in (write, write_elsewhere)]
            try:
                for number in range(20):
                    wait_for(lambda: len(seen) > (spans[-1].stop if spans else 3))
                    first = len(seen) - 1
                    homes.backup(state, tmp_path / f"backup-{number}", None)
                    spans.append(slice(first, len(seen) + 1))
            finally:
                stop.set()
        assert [each.result() for each in writers] == [None, None]

    for number, span in enumerate(spans):
        restored = Home(tmp_path / f"restored-{number}", tmp_path / "data")
        homes.restore(tmp_path / f"backup-{number}", restored.state, restored.data)
        JobQueue(restored.state).cancel(JobQueue(restored.state).newest()[0].id)
        with site_of(restored) as site:
            assert replies(site) in seen[span], number


def test_a_backup_names_damage_and_a_restore_overwrites_nothing(copied, tmp_path, monkeypatch):
    tables = copied.component("clicks", 2) / layout.TABLES
    tables.unlink()
    tables.write_bytes(b"junk")
    backup = tmp_path / "backup"
    backup.mkdir()
    assert "no folder" in command(copied, "backup", backup, "--data-root=dtaa", status=2).stderr
    assert "Version 2 of clicks is damaged" in command(copied, "backup", backup, status=1).stderr
    assert backup.stat().st_mode & 0o077 == 0
    assert "is not empty" in command(copied, "backup", backup, status=2).stderr
    assert "is not empty" in command(copied, "restore", backup, status=2).stderr
    with pytest.raises(InputError, match="is no backup"):
        homes.restore(copied.path, State(tmp_path / "new"), None)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Registry, "adopt_pointer", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        homes.restore(backup, State(tmp_path / "new"), None)
    new = replace(copied, path=tmp_path / "new")
    assert "3 versions" in command(new, "restore", backup).stdout
    assert new.export("clicks").version == 3  # the damaged version's number is not used again
    with pytest.raises(ConflictError):
        homes.restore(backup, new.state, None)


def test_a_version_goes_from_staging_to_production_and_meets_its_erasures(trained, tmp_path):
    staging, production = (
        with_models_of(tmp_path / "staging", trained),
        Home(tmp_path / "home", tmp_path),
    )
    with serving(staging) as source, serving(production, SHARDREC_ADMIN_KEY="key") as target:
        source.ask("buys", "events", events=[{"user": "u1", "item": "i1"}])
        staging.train(
            shop.but(shop.BUYS, data={"events": True}, train={"epochs": 1}, promote="always")
        )
        target.call("DELETE", "users/u123", status=204)
        copy = ["models", "copy", "buys", 2, "--to", target.url]
        assert "SHARDREC_TARGET_KEY" in command(staging, *copy, status=2).stderr
        printed = command(staging, *copy, SHARDREC_TARGET_KEY="key").stdout
        assert f"models promote buys 1 --server {target.url}" in printed
        again = command(
            production, *copy, "--server", source.url, "--json", SHARDREC_TARGET_KEY="key"
        )
        assert json.loads(again.stdout)["version"] == 1

        assert target.call("GET", "models/buys")["live"] is None
        target.call("PUT", "models/buys/live", {"version": 1})
        ours, theirs = (each.ask("buys", "recommend", user="u2") for each in (source, target))
        assert ours["items"] == theirs["items"]
        target.call("GET", "models/buys/users/u123", status=404)
        assert files_that_hold("u123", production.path / "models") == []
        assert production.load("buys").manifest.live.events_until == 0


def archive_with(archive, name, content=None, **member):
    """A copy in which one member is replaced or added, or with no content left out."""
    changed = io.BytesIO()
    with (
        tarfile.open(fileobj=io.BytesIO(archive)) as old,
        tarfile.open(fileobj=changed, mode="w") as new,
    ):
        for each in old:
            if each.name != name:
                new.addfile(each, old.extractfile(each))
        if content is not None:
            added = tarfile.TarInfo(name)
            for key, value in (member | {"size": len(content)}).items():
                setattr(added, key, value)
            new.addfile(added, io.BytesIO(content))
    return changed.getvalue()


def test_a_bad_archive_is_refused_and_leaves_nothing(trained, tmp_path):
    with site_of(copy_of(tmp_path, trained)) as site:
        whole = site.http.get("/v1/models/buys/versions/1/archive").content
        for name, content, reason in [
            ("buys", b"", "not a version's archive"),
            ("buys", os.urandom(5000), "not a version's archive"),
            ("buys", whole[: len(whole) // 2], "cut short"),
            ("stars", whole, "holds a version of 'buys'"),
            ("buys", archive_with(whole, layout.CATALOGUE, b"junk"), "The archive is damaged"),
            ("buys", archive_with(whole, layout.MANIFEST, b"[]"), "manifest is unreadable"),
            ("buys", archive_with(whole, layout.CATALOGUE), "does not hold the files"),
            ("buys", archive_with(whole, "../outside", b"x"), "no such file"),
            ("buys", archive_with(whole, "a", b"", type=tarfile.SYMTYPE, linkname="/"), "no such"),
        ]:
            refusal = site.call("POST", f"models/{name}/versions", status=422, content=content)
            assert reason in refusal["detail"]
        assert site.home.registry.version_numbers("buys") == [1]
        assert not list(site.home.path.glob("models/.staging/*"))
