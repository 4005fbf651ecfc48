"""The dashboard's pages, on one server with a key. Its cluster is not there, so jobs only wait."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from recommender.config.loader import parse_job
from recommender.store.result import CurvePoint
from service.jobs.formats import JobOutcome, JobRequest
from service.jobs.queue import JobQueue
from tests.support import shop
from tests.support.browser import (
    KEY,
    card,
    chromium,
    confirm,
    expect_error_at,
    field,
    follow,
    pick,
    press,
    sign_in,
    wait_for_poll,
    watched_page,
)
from tests.support.jobs import copy_of
from tests.support.processes import free_port, need, serving
from training.job_folder import JobFolder
from training.progress import Progress

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def site(tmp_path_factory, trained, blended):
    """Its home has `clicks` in three versions, `stars`, `buys` and `next`."""
    home = copy_of(tmp_path_factory.mktemp("dashboard"), trained, blended)
    home.export("clicks", promote=False, bits=8, keep=1)
    return home


@pytest.fixture(scope="module")
def server(site):
    cluster = f"--ray-address=http://127.0.0.1:{free_port()}"
    with serving(site, cluster, SHARDREC_ADMIN_KEY=KEY, SHARDREC_API_KEY="lesser") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, server):
    with watched_page(browser, server.url) as page:
        page.goto("/")
        sign_in(page)
        expect(page.get_by_role("heading", name="Models")).to_be_visible()
        yield page


def make_live(site, *versions):
    site.registry.pointer("clicks").unlink()
    for version in versions:
        site.registry.promote("clicks", version)


def add_job(site, state, error=None, field=None, **changes):
    spec = parse_job(shop.CLICKS | changes)
    store = JobQueue(site.state).store
    request = JobRequest(kind="train", name=spec.name, spec=spec.stored(), promote="always")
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


def test_a_wrong_key_keeps_the_form_and_signing_out_brings_it_back(page):
    page.goto("/#/models/buys")
    press(page, "Sign out")
    sign_in(page, "неверный")
    expect_error_at(page, "Admin key", "not this server's")
    page.reload()
    sign_in(page, "lesser")
    expect_error_at(page, "Admin key", "needs the admin key")
    sign_in(page)
    expect(page.get_by_role("heading", name="buys")).to_be_visible()
    press(page, "Sign out")
    page.reload()
    expect(field(page, "Admin key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_roles_that_cannot_be_guessed_are_asked_for(page, site, tmp_path):
    log = shop.log(300).rename(columns={"user": "a", "item": "b", "unused": MARKUP})
    log[["a", "b", MARKUP]].to_csv(tmp_path / "odd é.csv", index=False)
    (site.data / "odd é.csv").write_text("kept,until\nit,is replaced\n")
    follow(page, "Train")
    field(page, "Upload files").set_input_files(tmp_path / "odd é.csv")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert (site.data / "odd é.csv").read_text().startswith("kept")
    confirm(page, "Replace odd é.csv?", "Replace")

    expect(page.get_by_role("columnheader", name=MARKUP)).to_be_visible()
    expect(card(page, "2. Say what to learn").get_by_role("alert")).to_be_in_viewport()
    field(page, "User").select_option("a")
    field(page, "Item").select_option("b")
    press(page, "YAML")
    expect(field(page, "Job file")).to_have_value(re.compile("task: retrieval.*user: a", re.S))
    page.get_by_role("radio", name="Predict").check()
    field(page, "Column to predict").select_option(MARKUP)
    expect_error_at(page, "Column to predict", "must hold two values")
    assert page.locator("img").count() == 0


def test_training_over_a_live_version_asks_first(page, server, site):
    make_live(site, 1)
    page.reload()
    follow(page, "Train")
    field(page, "log.csv").check()
    field(page, "Name").fill("clicks")
    field(page, "items.csv").check()
    expect(card(page, "3. Check the job")).to_contain_text("Joined: items.csv")
    press(page, "Train")
    expect(page.get_by_role("dialog")).to_contain_text("go live in place of version 1")
    site.registry.promote("clicks", 2)
    press(page, "Train clicks")
    confirm(page, "changed meanwhile", "Close")
    wait_for_poll(page)
    press(page, "Train")
    confirm(page, "go live in place of version 2", "Train clicks")
    expect(page.get_by_role("heading", name="Training of clicks")).to_be_visible()
    server.call("POST", f"jobs/{page.url.rpartition('/')[2]}/cancel")


def test_jobs_are_paged_and_a_failed_one_has_its_log_and_can_be_mended(page, site):
    failed = add_job(site, "failed", "time: 'at' holds no times.", "time", name="oldest", time="at")
    failed.log_file.write_text(f"{MARKUP}\n")
    for _ in range(20):
        add_job(site, "cancelled")
    follow(page, "Jobs")
    expect(page.locator("tbody tr")).to_have_count(20)
    follow(page, "Older")
    page.reload()
    expect(page.locator("tbody tr").first).to_contain_text("oldest")
    field(page, "State").select_option("failed")
    expect(page.get_by_role("navigation", name="Pages")).to_have_text("1–1 of 1")
    page.get_by_role("link", name="oldest").click()
    expect(card(page, "Log")).to_contain_text(MARKUP)
    follow(page, "Edit and train again")
    expect_error_at(page, "Time", "holds no times")


def test_polls_and_new_jobs_leave_the_open_job_as_it_is(page, server, site):
    ours = add_job(site, "queued")
    ours.log_file.write_text("line\n" * 200)
    page.goto(f"/#/jobs/{ours.id}")
    log = page.locator(".log")
    log.focus()
    log.evaluate("box => { box.scrollTop = 50; scrollTo(0, 40); }")
    page.evaluate("new Promise(requestAnimationFrame)")
    newer = add_job(site, "queued", name="newer")
    ours.log_file.write_text("line\n" * 200 + "more\n")
    expect(log).to_contain_text("more")
    expect(log).to_be_focused()
    assert log.evaluate("box => [box.scrollTop, scrollY]") == [50, 40]

    curve = [CurvePoint(epoch=n, loss=0.5, metric=0.7 + n * 1e-5) for n in (1, 2)]
    ours.write_progress(Progress(curve=curve))
    expect(page.get_by_role("img", name="Validation AUC").locator("circle")).to_have_count(2)
    expect_readable_charts(page)
    press(page, "Cancel")
    confirm(page, ours.id, "Cancel the job")
    states = [server.call("GET", f"jobs/{each.id}")["state"] for each in (ours, newer)]
    assert states == ["cancelled", "queued"]


def expect_readable_charts(page):
    expect(page.locator("svg .x-ticks").first).to_be_visible()
    for axis in page.locator(".x-ticks, .y-ticks").all():
        ticks = axis.locator("text").all_text_contents()
        assert len(ticks) == len(set(ticks)) > 1
        assert axis.locator("text").first.bounding_box()["height"] >= 11


def test_a_version_has_its_report(page, site):
    result = site.registry.version("clicks", 2)
    follow(page, "clicks")
    follow(page, "Version 2")
    baselines = card(page, "Against the baselines").locator(".bars")
    for part, name in (("test", "Test"), ("valid", "Validation")):
        press(page, name)
        for scorer in ("served", "linear", "mean"):
            expect(baselines).to_contain_text(f"{result.main_value(scorer, part):.4f}")
    features = [each.feature for each in result.importance]
    expect(card(page, "Feature importance").locator(".bar-name")).to_have_text(features)
    bins = len(result.reliability["valid"])
    expect(card(page, "Calibration").locator("circle")).to_have_count(bins)
    expect(card(page, "Size against accuracy").locator("circle")).to_have_count(2)
    expect(page.locator(".shard")).to_have_count(6)
    expect_readable_charts(page)

    page.goto("/#/models/next/versions/1")
    sources = site.registry.version("next", 1).sources
    expect(card(page, "Sources").get_by_role("listitem")).to_have_count(len(sources))


def test_two_versions_side_by_side(page, site):
    page.goto("/#/models/clicks/compare?a=1&b=3")
    field(page, "With").select_option("2")
    scores = [site.registry.version("clicks", n).main_value("served", "valid") for n in (1, 2)]
    row = page.get_by_role("row", name="Validation AUC").get_by_role("cell")
    expect(row).to_contain_text(["AUC", *(f"{score:.4f}" for score in scores)])
    field(page, "File with later rows").fill("missing.csv")
    press(page, "Evaluate")
    expect_error_at(page, "File with later rows", "matches 'missing.csv'")
    follow(page, "Compare their lists")
    expect(page.locator(".lists .badge")).to_contain_text(["version 1", "version 2"])


def test_a_double_click_rolls_back_once_and_a_stale_one_not_at_all(page, site):
    make_live(site, 1, 2, 3)
    page.goto("/#/models/clicks")
    page.get_by_role("button", name="Roll back to 2").dblclick()
    expect(page.get_by_role("dialog")).to_contain_text("Roll clicks back to version 2?")
    assert site.registry.live("clicks") == 3
    page.get_by_role("button", name="Roll back to version 2").dblclick()
    expect(page.locator(".page-head")).to_contain_text("version 2 is live")
    assert site.registry.live("clicks") == 2

    page.keyboard.press("Escape")
    press(page, "Roll back to 1")
    site.registry.promote("clicks", 3)
    expect(page.locator(".page-head")).to_contain_text("version 3 is live")
    press(page, "Roll back to version 1")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("changed meanwhile")
    assert site.registry.live("clicks") == 3

    press(page, "Close")
    press(page.get_by_role("row", name="Version 1"), "Promote")
    confirm(page, "in place of version 3", "Promote version 1")
    assert site.registry.live("clicks") == 1


def test_a_split_and_its_online_results(page, server, site):
    make_live(site, 1)
    page.goto("/#/models/clicks/traffic")
    field(page, "Share of version 2").fill("30")
    wait_for_poll(page)
    expect(field(page, "Share of version 2")).to_be_focused()
    press(page, "Split")
    expect(page.get_by_role("alert")).to_contain_text("add up to 130%")
    field(page, "Share of version 1").fill("70")
    press(page, "Split")
    confirm(page, "70% to version 1, 30% to version 2", "Start the split")
    assert server.call("GET", "models/clicks/traffic")["shares"] == {"1": 0.7, "2": 0.3}

    replies = [server.ask("clicks", "popular", user=f"v{n}") for n in range(40)]
    events = [{"user": "v0", "item": "i1", "type": "1", "list": replies[0]["list"]}]
    server.ask("clicks", "events", events=events)
    press(page, "End the split")
    confirm(page, "go back to version 1", "End the split")
    served = sum(reply["version"] == 2 for reply in replies)
    results = card(page, "Online results")
    expect(results.locator("tbody tr").last.locator("td")).to_have_text(["2", *[str(served)] * 2])
    expect(results.locator(".bars li")).to_have_count(2)
    assert site.registry.read_pointer("clicks").split is None


def test_a_schedule_is_set_in_words(page, server):
    page.goto("/#/models/next/schedule")
    field(page, "How often").select_option("cron")
    field(page, "Cron expression").fill("every night")
    press(page, "Save")
    confirm(page, "Retrain next", "Set the schedule")
    expect_error_at(page, "Cron expression", "five fields")
    field(page, "How often").select_option("weekly")
    field(page, "Day").select_option(label="Friday")
    field(page, "Time").fill("03:30")
    field(page, "Time zone").select_option("Europe/Oslo")
    field(page, "Learn from the recorded events too").check()
    press(page, "Save")
    confirm(page, "Every Friday at 03:30", "Set the schedule")
    stored = server.call("GET", "models/next/schedule")
    assert (stored["cron"], stored["timezone"]) == ("30 3 * * 5", "Europe/Oslo")
    assert stored["job"]["data"]["events"] and stored["job"]["promote"] == "auto"
    press(page, "Remove")
    server.call("PUT", "models/next/schedule", {"cron": "0 1 * * *", "job": stored["job"]})
    press(page, "Remove the schedule")
    confirm(page, "changed meanwhile", "Close")
    expect(field(page, "Time")).to_have_value("01:00")
    press(page, "Remove")
    confirm(page, "schedule of next", "Remove the schedule")
    expect(card(page, "Retraining")).to_contain_text("no schedule")


def test_a_users_list_with_rules_and_its_request(page, server):
    page.goto("/#/explore/next")
    pick(page, "Find a user", "u17")
    first, *_ = titles(page, server, "next", "recommend", user="u17")
    newest = server.call("GET", "models/next/users/u17")["history"][-1]["item"]
    history = page.get_by_role("list", name="History").get_by_role("link")
    expect(history.first).to_have_text(f"<b>Item</b> {newest[1:]}")
    expect(page.locator(".items .reason")).to_have_count(10)

    field(page, f"Actions for {first}").click()
    press(page, "Leave out of this list")
    press(page, "Add a filter")
    field(page, "Filter 1: column").select_option("price")
    field(page, "Filter 1: test").select_option("at_most")
    field(page, "Filter 1: value").fill("cheap")
    page.keyboard.press("Enter")
    expect(card(page, "Rules").get_by_role("alert")).to_contain_text("a number, an ISO time")
    field(page, "Filter 1: value").fill("60")
    page.keyboard.press("Enter")
    page.reload()
    rules = {"filter": [{"column": "price", "at_most": 60}], "exclude": [f"i{first.split()[1]}"]}
    expected = titles(page, server, "next", "recommend", user="u17", **rules)
    assert not server.call("GET", "models/next/online")["versions"][0]["lists"]

    keys = os.environ | {"SHARDREC_API_KEY": "lesser", "SHARDREC_ADMIN_KEY": KEY}
    need("curl")
    for title, answer in (("Recommended for user u17", expected[0]), ("User", newest)):
        view = card(page, title)
        view.get_by_text("Show the request").click()
        for language, program in (("curl", "sh"), ("Python", sys.executable)):
            press(view, language)
            code = view.locator("pre").inner_text()
            done = subprocess.run([program, "-c", code], env=keys, capture_output=True, text=True)
            assert answer in done.stdout and KEY not in code, done.stderr


def test_similar_finds_by_title_and_a_fallback_says_so(page, server):
    page.goto("/#/explore/buys/similar?item=i3")
    pick(page, "Find an item", "no such title")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    titles(page, server, "buys", "similar", item="i3")
    pick(page, "Find an item", "item</b> 157")
    expect(card(page, "Similar to <b>Item</b> 157")).to_be_visible()
    titles(page, server, "buys", "similar", item="i157")

    page.goto("/#/explore/buys/similar?item=A title")
    expect(card(page, "Popular items, as a fallback")).to_contain_text("knows nothing of the item")
    follow(page, "For a user")
    pick(page, "Find a user", "a stranger")
    expect(card(page, "Popular items, as a fallback")).to_contain_text("user a stranger")


def test_a_basket_trends_and_hiding(page, server):
    page.goto("/#/explore/next/basket")
    pick(page, "Add an item", "i8")
    first, *_ = titles(page, server, "next", "together", items=["i8"])
    field(page, f"Actions for {first}").click()
    press(page, "Add to basket")
    titles(page, server, "next", "together", items=["i8", f"i{first.split()[1]}"])

    follow(page, "Trending")
    field(page, "Count the events of").select_option("24h")
    best, *_ = titles(page, server, "next", "popular", window="24h")
    field(page, f"Actions for {best}").click()
    press(page, "Hide from all users")
    confirm(page, f"Hide {best}?", "Hide it")
    assert best not in titles(page, server, "next", "popular", window="24h")
    follow(page, "Similar")
    pick(page, "Find an item", f"i{best.split()[1]}")
    press(page, "Show again")
    confirm(page, best, "Show it")
    assert not server.call("GET", f"models/next/items/i{best.split()[1]}")["hidden"]


def test_a_row_is_scored_and_explained(page, server):
    page.goto("/#/explore/stars/score")
    field(page, "user").fill("u1")
    field(page, "item").fill("i1")
    press(page, "Score")
    (score,) = server.ask("stars", "predict", rows=[{"user": "u1", "item": "i1"}])["scores"]
    expect(page.locator(".score")).to_have_text(f"{score:.3f}")
    expect(card(page, "Its score").locator(".bar-name").first).to_be_visible()


def test_a_late_reply_never_shows_under_another_version(page, server):
    page.goto("/#/explore/clicks/user?user=u1&version=1")
    expect(page.locator(".items li")).to_have_count(10)
    held = []
    page.route("**/recommend?version=2", lambda route: held.append(route))
    with page.expect_request("**/recommend?version=2"):
        field(page, "Version").select_option("2")
    expect(page.locator(".items li")).to_have_count(0)
    field(page, "Version").select_option("3")
    expect(page.locator(".lists .badge")).to_contain_text("version 3")
    with page.expect_response(re.compile("items.*id=.*version=2")):
        held[0].continue_()
    wait_for_poll(page)
    expect(page.locator(".lists .badge")).to_contain_text("version 3")


def test_a_damaged_model_spoils_only_itself(page, site):
    make_live(site, 1)
    models = site.path / "models"
    with damaged(models / "stars/1/manifest.json"), damaged(models / "clicks/live"):
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text(["pointer of clicks", "of stars"])
        expect(page.locator(".card", has_text="buys")).to_contain_text("NDCG@10")
        follow(page, "stars")
        expect(page.get_by_role("row", name="Version 1")).to_contain_text("damaged")
        page.goto("/#/models/clicks")
        press(page.get_by_role("row", name="Version 1"), "Promote")
        confirm(page, "version 1 of clicks", "Promote version 1")
        expect(page.locator(".page-head")).to_contain_text("version 1 is live")


def test_a_proxys_502_and_a_hung_server_are_said_in_view(page, server):
    page.goto("/#/models/clicks/versions/1")
    card(page, "Curves").scroll_into_view_if_needed()
    banner = page.locator(".outage")
    page.route("**/v1/**", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    expect(banner).to_contain_text("a proxy answered 502")
    expect(banner).to_be_in_viewport()
    page.unroute("**/v1/**")
    expect(banner).to_have_count(0)
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(banner).to_contain_text("has not answered")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.get_by_text("Connected")).to_be_visible()
    expect(card(page, "Curves")).to_be_in_viewport()


def test_every_page_fits_a_phone(page, site):
    make_live(site, 1)
    page.set_viewport_size({"width": 390, "height": 800})
    landmarks = {
        "train?path=log.csv": ".features",
        "jobs": ".card :is(table, .empty)",
        "models/clicks/compare": ".side-by-side",
        "models/clicks/traffic": ".share",
        "models/clicks/schedule": "form",
        "explore/clicks": ".items",
        "models/clicks/versions/1": "svg",
    }
    for address, landmark in landmarks.items():
        page.goto(f"/#/{address}")
        expect(page.locator(landmark).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, address
    expect_readable_charts(page)
    follow(page, "Versions")
    for marker in (page.locator("td .badge"), page.get_by_role("button", name="Promote").first):
        expect(marker).to_be_in_viewport(ratio=1)


def test_the_api_page_needs_no_other_host(page):
    follow(page, "API")
    expect(page.get_by_text("Predict", exact=True).first).to_be_visible()
