"""Jobs that run by themselves, and the versions that they leave."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from recommender.config.job import Export
from recommender.config.loader import parse_job
from recommender.errors import InputError, NotFoundError, ShardrecError
from service.api import metrics
from service.home import DatabaseAwayError
from service.jobs import launchers, schedules
from service.jobs.formats import JobOutcome
from service.jobs.queue import JobQueue
from service.jobs.schedules import Scheduler
from service.registry.host import ModelHost
from tests.support import shop
from tests.support.live import Live
from training.job_folder import JobFolder
from training.read.paths import DataRoot

NIGHTLY = "30 3 * * *"


def scheduler(home):
    return Scheduler(JobQueue(home.state), DataRoot(home.data))


def nightly(home, job=shop.CLICKS):
    return scheduler(home).set(job["name"], NIGHTLY, "Asia/Tokyo", parse_job(job))


def test_many_processes_queue_a_due_job_once(home):
    due = nightly(home).next
    assert (due.hour, due.minute) == (18, 30)
    scheduler(home).queue_due(due - timedelta(seconds=1))
    assert not JobQueue(home.state).newest()
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: scheduler(home).queue_due(due), range(6)))
    (job,) = JobQueue(home.state).newest()
    schedule = scheduler(home).get("clicks")
    assert (schedule.last_job, schedule.next) == (job.id, due + timedelta(days=1))


def test_after_downtime_it_runs_once_and_never_piles_up(home):
    queue = JobQueue(home.state)
    back = nightly(home).next + timedelta(days=9, hours=1)
    for _ in range(3):
        scheduler(home).queue_due(back)
    scheduler(home).queue_due(back + timedelta(days=1))  # the first has not even started
    (job,) = queue.newest()
    queue.cancel(job.id)
    scheduler(home).queue_due(back + timedelta(days=2))
    assert len(queue.newest()) == 2
    scheduler(home).remove("clicks")
    scheduler(home).queue_due(back + timedelta(days=9))
    assert len(queue.newest()) == 2
    with pytest.raises(NotFoundError):
        scheduler(home).get("clicks")


def test_a_crash_before_the_schedule_is_saved_queues_no_second_job(home):
    due = nightly(home).next
    before = scheduler(home).get("clicks")
    scheduler(home).queue_due(due)
    scheduler(home)._save("clicks", before)
    scheduler(home).queue_due(due)
    assert len(JobQueue(home.state).newest()) == 1


def test_a_refused_or_damaged_schedule_says_why_and_holds_up_no_other(here):
    shop.write(here.data)
    due = nightly(here).next
    nightly(here, shop.NEXT)
    (here.path / "schedules").mkdir()  # where format 6 kept them
    (here.path / "schedules/broken.json").write_text("{")
    (here.data / "log.csv").unlink()
    with pytest.raises(ShardrecError, match="schedule of broken is damaged"):
        scheduler(here).queue_due(due)
    assert "log.csv" in scheduler(here).get("clicks").error
    assert [job.name for job in JobQueue(here.state).newest()] == ["next"]


@pytest.mark.parametrize(
    ("name", "cron", "job", "field"),
    [
        ("clicks", "* * * *", {}, "cron"),
        ("clicks", "61 * * * *", {}, "cron"),
        ("clicks", "0 0 30 2 *", {}, "cron"),
        ("clicks", "² * * * *", {}, "cron"),
        ("other", NIGHTLY, {}, "job.name"),
        ("clicks", NIGHTLY, {"label": "clikc"}, "job.label"),
    ],
)
def test_a_bad_schedule_is_refused_at_once(home, name, cron, job, field):
    with pytest.raises(InputError) as refusal:
        scheduler(home).set(name, cron, "UTC", parse_job(shop.CLICKS | job))
    assert refusal.value.field == field


@pytest.mark.parametrize("day", [(2027, 3, 27), (2027, 10, 30)], ids=["spring", "autumn"])
def test_a_nightly_job_runs_once_on_the_night_that_the_clocks_change(day):
    now = start = datetime(*day, 12, tzinfo=UTC)
    due = schedules._next_time("30 2 * * *", "Europe/Berlin", now)
    runs = 0
    while now < start + timedelta(days=1):
        now += timedelta(minutes=10)
        if due <= now:
            runs += 1
            due = schedules._next_time("30 2 * * *", "Europe/Berlin", now)
    assert runs == 1


@pytest.fixture
def no_processes(monkeypatch):
    monkeypatch.setattr(
        launchers.LocalLauncher, "launch", lambda _, folder, n: folder.mark_started()
    )


def test_keep_versions_spares_what_serves_and_what_jobs_need(copied, no_processes):
    for _ in range(7):
        copied.export("clicks", promote=False, bits=8, keep=1)
    for version in (2, 3):
        copied.registry.promote("clicks", version)
    queue = JobQueue(copied.state)
    root = DataRoot(copied.data)
    stopped = queue.submit(parse_job(shop.but(shop.CLICKS, train={"warm_start": 4})), root)
    queue.cancel(stopped.id)
    job = queue.submit(parse_job(shop.CLICKS | {"keep_versions": 2}), root)
    queue.advance()
    queue.export("clicks", Export(), 6, "never")
    outcome = JobOutcome(state="succeeded").model_dump_json()
    JobFolder(copied.path / "jobs" / job.id).outcome_file.write_text(outcome)
    queue.settle()
    assert copied.registry.version_numbers("clicks") == [2, 3, 4, 6, 8, 9]
    assert copied.registry.version_numbers("stars") == [1]


def test_a_job_waits_for_the_database_and_then_gets_its_live_data(
    copied, postgres, monkeypatch, no_processes
):
    monkeypatch.setenv("SHARDREC_DATABASE_URL", postgres.new_database())
    Live(copied, "clicks").forget("u1")
    queue = JobQueue(copied.state)
    id = queue.submit(parse_job(shop.CLICKS), DataRoot(copied.data)).id
    postgres.crash()
    try:
        with pytest.raises(DatabaseAwayError):
            queue.advance()
    finally:
        postgres.start()
    assert queue.get(id).state == "queued"
    queue.advance()
    (record,) = JobFolder(copied.path / "jobs" / id).live.records
    assert queue.get(id).state == "running" and record.forgotten


def test_the_metrics_say_why_a_schedule_has_put_no_version_live(copied, no_processes, tmp_path):
    copied.data = shop.write(tmp_path)
    host = ModelHost(copied.registry)
    host.refresh()
    runs = scheduler(copied)
    held = copied.registry.version("clicks", 2).model_copy(update={"held": ["It is worse."]})

    def alarms():
        text = metrics.exposition(host, runs).decode()
        assert float(re.search(r'age_seconds{model="clicks"} (.+)', text)[1]) > 0
        return re.findall(r'shardrec_schedule_(\w+){model="clicks"} 1', text)

    def run(outcome=None):
        runs.queue_due(runs.get("clicks").next)
        if outcome:
            runs.queue.store.finish(runs.get("clicks").last_job, outcome)
        return alarms()

    nightly(copied)
    assert alarms() == []
    assert run(JobOutcome(state="failed")) == ["failed"] == run()  # also while the next one waits
    assert run(JobOutcome(state="succeeded", result=held)) == ["held"]
    copied.registry.promote("clicks", 2)
    assert alarms() == []
    (tmp_path / "log.csv").unlink()
    assert run() == ["refused"]
