"""The queue's decisions. Export jobs stand in where a real process is needed: they need no Ray."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from embeddings.keys import id_key
from recommender.config.job import Export
from recommender.config.loader import parse_job
from recommender.errors import ConflictError, InputError, QueueFullError
from service.jobs import launchers, queue
from service.jobs.queue import JobQueue
from service.registry.in_folder import FolderVersions
from tests.support import shop
from tests.support.jobs import Home, fit
from tests.support.live import Live
from tests.support.processes import wait_for
from tests.support.ranks import on_ranks
from tests.support.site import files_that_hold
from training.ingest.live_snapshot import LiveSnapshot
from training.job_folder import JobFolder
from training.read.paths import DataRoot


def ended(jobs, id):
    return wait_for(
        lambda: jobs.advance() or ((job := jobs.get(id)).state not in ("queued", "running") and job)
    )


def test_jobs_are_listed_and_counted_by_model(store, home):
    jobs, root = JobQueue(home.state), DataRoot(home.data)
    with_nul = shop.but(shop.STARS, data={"filter": {"column": "unused", "not_in": ["\0"]}})
    ids = [jobs.submit(parse_job(job), root).id for job in (shop.CLICKS, with_nul, shop.CLICKS)]
    jobs.cancel(ids[0])
    assert [job.id for job in jobs.newest(models=["clicks"])] == [ids[2], ids[0]]
    assert [job.id for job in jobs.newest(1, 1, "queued", ["clicks", "stars"])] == [ids[1]]
    assert (jobs.count(None, ["clicks"]), jobs.count("queued", ["clicks"])) == (2, 1)
    assert jobs.newest(models=["click"]) == []


def test_an_idempotency_key_gives_the_same_job_once(home):
    jobs, root = JobQueue(home.state), DataRoot(home.data)
    first, again = (jobs.submit(parse_job(shop.CLICKS), root, "key") for _ in range(2))
    assert first.id == again.id and len(jobs.newest()) == 1
    with pytest.raises(InputError, match="another job file"):
        jobs.submit(parse_job(shop.STARS), root, "key")


def test_the_queue_has_a_depth_and_waiting_jobs_can_be_cancelled(copied, monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED", 1)
    id = (jobs := JobQueue(copied.state)).export("clicks", Export(), None, "never").id
    with pytest.raises(QueueFullError):
        jobs.export("clicks", Export(), None, "never")
    with pytest.raises(ConflictError):
        jobs.resume(id)
    assert [jobs.cancel(id).state, jobs.resume(id).state] == ["cancelled", "queued"]


def test_jobs_go_in_turn_and_are_neither_lost_nor_run_twice(copied, monkeypatch):
    jobs = JobQueue(copied.state)
    first, second = (
        jobs.export(name, Export(bits=2, keep=0), None, "if_better").id
        for name in ("clicks", "stars")
    )
    with monkeypatch.context() as patch:  # as if the server died between its note and the launch
        patch.setattr(launchers.LocalLauncher, "launch", lambda *_: None)
        jobs.advance()
    jobs = JobQueue(copied.state)
    jobs.advance()
    assert [jobs.get(id).state for id in (first, second)] == ["running", "queued"]
    jobs.cancel(second)

    folder = JobFolder(copied.path / "jobs" / first)
    os.kill(wait_for(folder.started_pid), signal.SIGKILL)
    assert "killed" in ended(jobs, first).error
    jobs.resume(first)
    result = ended(jobs, first).result
    assert (result.version, result.promoted, copied.registry.live("clicks")) == (3, False, 1)
    assert result.held[0].startswith("Its auc is")

    # As if it had been killed between publishing and saying so.
    jobs.store.queue_again(jobs.store.get(first))
    assert ended(jobs, first).result.version == 3 == len(copied.registry.model("clicks").versions)
    assert not [path for path in folder.path.iterdir() if path.is_dir()]


def test_checkpoints_that_nobody_resumes_are_dropped(home, monkeypatch):
    jobs = JobQueue(home.state)
    id = jobs.cancel(jobs.submit(parse_job(shop.CLICKS), DataRoot(home.data)).id).id
    (checkpoints := home.path / "jobs" / id / "checkpoints").mkdir(parents=True)
    jobs.tidy()
    assert checkpoints.exists()
    later = time.time() + 8 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    jobs.tidy()
    assert not checkpoints.exists()


@pytest.mark.slow
def test_a_full_disk_fails_the_job_and_harms_no_version(trained, tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        shutil.copytree(trained.path / "models/clicks", tmp_path / "models/clicks")
        home = Home(tmp_path, trained.data)
        jobs = JobQueue(home.state)
        id = jobs.export("clicks", Export(), None, "always").id
        (tmp_path / "filler").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 64_000))
        assert ended(jobs, id).error == "The disk is full. Make room, then resume the job."
        assert (
            home.load("clicks").warmed().version == 1
            and len(home.registry.model("clicks").versions) == 2
        )
        (tmp_path / "filler").unlink()
        jobs.resume(id)
        assert ended(jobs, id).result.version == 3 == home.registry.live("clicks")
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_resume_that_finds_no_checkpoint_says_so(home, monkeypatch):
    jobs = JobQueue(home.state)
    id = jobs.cancel(jobs.submit(parse_job(shop.CLICKS), DataRoot(home.data)).id).id
    assert jobs.resume(id).note is None  # it had not begun
    on_ranks(1, fit, run := home.prepare(shop.but(shop.CLICKS, train={"epochs": 1})))
    run.folder.path.rename(home.path / "jobs" / id)
    resumed = jobs.resume(jobs.cancel(id).id)
    assert resumed.note is None and resumed.progress.curve

    jobs.cancel(id)
    later = time.time() + 8 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    jobs.tidy()
    resumed = jobs.resume(id)
    assert "starts afresh" in resumed.note and "7 days" in resumed.note
    assert resumed.progress.curve == []
    assert jobs.resume(jobs.cancel(id).id).note == resumed.note


def test_a_job_that_fails_on_its_job_file_names_the_field(here):
    log = here.data / "log.csv"
    log.write_text("user,unit price,click\nu1,3,1\n")
    job = {
        "name": "late",
        "task": "binary",
        "data": {"train": log.name},
        "label": "click",
        "features": {"user": "id", "unit price": "number"},
    }
    jobs = JobQueue(here.state)
    id = jobs.submit(parse_job(job), DataRoot(here.data)).id
    log.write_text("user,price,click\nu1,3,1\n")
    failed = ended(jobs, id)
    assert (failed.state, failed.bad_input) == ("failed", True)
    assert failed.field == "features.unit price" and failed.error.startswith(failed.field)


def test_a_damaged_outcome_fails_its_own_job_and_holds_up_no_other(copied, monkeypatch):
    def leave_junk(_, folder, attempt):
        folder.mark_started()
        folder.outcome_file.write_text("{")

    monkeypatch.setattr(launchers.LocalLauncher, "launch", leave_junk)
    jobs = JobQueue(copied.state)
    ids = [jobs.export(name, Export(), None, "never").id for name in ("clicks", "stars")]
    assert [ended(jobs, id).state for id in ids] == ["failed", "failed"]


def test_an_erasure_reaches_a_job_that_is_being_given_its_live_data(copied, monkeypatch):
    jobs = JobQueue(copied.state)
    Live(copied, "clicks").had("u2", "i1")
    id = jobs.export("clicks", Export(), None, "never").id
    write = LiveSnapshot.write
    monkeypatch.setattr(
        LiveSnapshot, "write", lambda *given: write(*given) or jobs.erase_user("u1", None)
    )
    monkeypatch.setattr(launchers.LocalLauncher, "launch", lambda *_: None)
    jobs.advance()
    assert JobFolder(copied.path / "jobs" / id).erased_keys() == [id_key("u1")]


def test_a_user_who_is_erased_during_the_upload_is_not_published(copied, monkeypatch):
    def erase(*_):
        (path,) = copied.path.glob("jobs/*")
        JobFolder(path).note_erased(id_key("u123"))

    monkeypatch.setattr(FolderVersions, "upload", erase)
    folder = copied.registry.folder("buys", copied.export("buys").version)
    assert files_that_hold("u123", folder) == [] and copied.load("buys").version == 2


def test_a_command_with_the_database_and_another_folder_leaves_a_job_alone(
    copied, here, postgres, monkeypatch
):
    monkeypatch.setenv("SHARDREC_DATABASE_URL", postgres.new_database())
    jobs = JobQueue(copied.state)
    id = jobs.export("clicks", Export(bits=8, keep=1), None, "never").id
    jobs.advance()
    for _ in range(3):
        JobQueue(here.state).settle()
    assert not (here.path / "jobs").exists() and ended(jobs, id).result.version == 3
