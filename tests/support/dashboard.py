"""What the dashboard's tests set up on the server, and expect of a page."""

from contextlib import contextmanager

from playwright.sync_api import expect

from recommender.config.loader import parse_job
from service.jobs.formats import JobOutcome, JobRequest
from service.jobs.queue import JobQueue
from tests.support import shop
from training.job_folder import JobFolder

MARKUP = "<img src=x onerror=alert(1)>"


def make_live(site, *versions):
    site.registry.pointer("clicks").unlink()
    for version in versions:
        site.registry.promote("clicks", version)


def add_job(site, state, error=None, field=None, earlier_seconds=0, **changes):
    spec = parse_job(shop.CLICKS | changes)
    store = JobQueue(site.state).store
    request = JobRequest(kind="train", name=spec.name, spec=spec.stored(), promote="always")
    request.earlier_seconds = earlier_seconds
    id = store.add(request, None)
    if state != "queued":
        store.finish(id, JobOutcome(state=state, error=error, bad_input=bool(error), field=field))
    folder = JobFolder(site.path / "jobs" / id)
    folder.path.mkdir(exist_ok=True)
    return folder


def titles(page, server, model, verb, **body):
    """Expects the first list on the page to be the one that the server gives."""
    listed = server.ask(model, verb, fields=["title"], preview=True, **body)["items"]
    expected = [item["fields"]["title"] for item in listed]
    expect(page.locator(".items").first.locator(".item-name")).to_have_text(expected)
    return expected


@contextmanager
def damaged(path):
    whole = path.read_bytes()
    path.chmod(0o644)
    path.write_text("{")
    yield
    path.write_bytes(whole)


def expect_readable_charts(page):
    expect(page.locator("svg .x-ticks").first).to_be_visible()
    for axis in page.locator(".x-ticks, .y-ticks").all():
        ticks = axis.locator("text").all_text_contents()
        assert len(ticks) == len(set(ticks)) > 1
        assert axis.locator("text").first.bounding_box()["height"] >= 11
