import json

import pytest
from playwright.sync_api import expect, sync_playwright

from recommender.config.loader import parse_job
from recommender.store.result import CurvePoint
from service.jobs.queue import JobQueue
from tests.support import shop
from tests.support.processes import need, serving
from training.job_folder import JobFolder
from training.progress import Progress
from training.read.paths import DataRoot

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture
def page():
    chromium = need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def test_the_dashboard(page, copied, tmp_path):
    shop.log(500).rename(columns={"wait": MARKUP}).to_csv(tmp_path / "log.csv", index=False)
    copied.data = tmp_path
    job = shop.CLICKS | {"name": "odd", "data": {"train": "log.csv"}, "features": {MARKUP: "id"}}
    copied.train(job)
    jobs = JobQueue(copied.path)
    id = jobs.cancel(jobs.submit(parse_job(job), DataRoot(tmp_path)).id).id
    folder = JobFolder(copied.path / "jobs" / id)
    folder.path.mkdir()
    asked, errors = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with serving(copied, SHARDREC_ADMIN_KEY="key") as server:
        page.goto(server.url)
        page.get_by_label("Admin key").fill("key")
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("#jobs")).to_contain_text("cancelled")
        for epochs in (2, 3):
            curve = [CurvePoint(epoch=n, loss=1 / (n + 1), metric=n) for n in range(epochs)]
            folder.write_progress(Progress(curve=curve))
            expect(page.locator("#job circle")).to_have_count(epochs)

        page.get_by_role("button", name="odd").click()
        expect(page.locator("#version")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0

        page.get_by_role("button", name="clicks").click()
        expect(page.get_by_role("img", name="Validation auc against size")).to_be_visible()
        expect(page.locator("#version .shard")).to_have_count(6)
        page.get_by_role("button", name="Promote").click()
        expect(page.locator("#models tr", has_text="Version 2")).to_contain_text("live")
        page.get_by_role("button", name="Roll back").click()
        expect(page.locator("#models tr", has_text="Version 1")).to_contain_text("live")
        assert copied.registry.live("clicks") == 1

        page.get_by_label("Call").select_option("recommend")
        page.get_by_label("Request").fill(json.dumps({"user": "u1", "k": 1, "fields": ["title"]}))
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#reply")).to_contain_text("<b>Item</b>")

        page.goto(f"{server.url}/docs")
        expect(
            page.get_by_text("Score rows").or_(page.get_by_text("Predict", exact=True)).first
        ).to_be_visible()
    assert not errors and all(url.startswith((server.url, "data:")) for url in asked)
