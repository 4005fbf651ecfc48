"""The pages of a model: versions, comparisons, traffic, scenarios and the schedule."""

import json
import re
import shutil
from urllib.parse import quote

from playwright.sync_api import expect

from recommender.store.manifest import Manifest
from recommender.store.result import Result
from service.jobs.formats import JobOutcome
from service.jobs.queue import JobQueue
from tests.support import shop
from tests.support.browser import (
    card,
    confirm,
    expect_error_at,
    field,
    follow,
    press,
    wait_for_poll,
)
from tests.support.dashboard import (
    expect_readable_charts,
    make_live,
    titles,
)
from tests.support.jobs import make_due
from tests.support.processes import wait_for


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


def with_result(site, name, version, **changes):
    folder = site.registry.folder(name, version)
    manifest = Manifest.read(folder)
    manifest.result = Result.model_validate(manifest.result.model_dump() | changes)
    (folder / "manifest.json").chmod(0o644)
    (folder / "manifest.json").write_text(manifest.text())


def test_every_page_shows_the_servers_verdict_whatever_the_gap(page, site):
    test = {"against": "popularity", "gain": 0.01, "standard_error": 0.02, "verdict": "undecided"}
    with_result(site, "buys", 1, against_baseline={"valid": test})
    page.reload()
    for address in ("models", "models/buys", "models/buys/versions/1"):
        page.goto(f"/#/{address}")
        expect(page.locator("main")).to_contain_text("No clear difference from best sellers")
        expect(page.locator("main")).not_to_contain_text(re.compile("% better|times as good"))


def test_a_held_version_shows_its_reasons_until_it_is_promoted(page, site):
    make_live(site, 1)
    with_result(site, "clicks", 3, held=["It has 12 rows, and version 1 had 8,000."])
    page.reload()
    follow(page, "See why")
    expect(card(page, "Version 3")).to_contain_text("was held, so its job did not make it live")
    press(page, "Promote")
    confirm(page, "Its job held it. It has 12 rows", "Promote version 3")
    follow(page, "Versions")
    expect(page.locator(".page-head")).to_contain_text("version 3 is live")
    expect(page.locator("main")).not_to_contain_text("held")
    with_result(site, "clicks", 3, held=[])


def test_a_comparison_keeps_to_its_link_and_has_every_label(page, site):
    page.goto("/#/models/clicks/compare?a=9&b=2")
    expect(page.get_by_role("note")).to_contain_text("no version 9")
    expect(card(page, "Side by side")).to_have_count(0)
    site.train(shop.but(shop.BOTH, train={"epochs": 1}))
    second = site.export("both", bits=8)
    page.goto("/#/models/both/compare")
    rmse = second.labels["stars"].metrics["served"]["valid"]["rmse"]
    expect(page.get_by_role("row", name="stars: Validation RMSE")).to_contain_text(f"{rmse:.4f}")
    expect(page.get_by_role("row", name="click: Validation AUC")).to_be_visible()


def test_an_evaluation_picks_its_file_and_leads_to_compare_and_promote(page, server, site):
    make_live(site, 1)
    shop.log(1500, seed=5).to_csv(site.data / "later.csv", index=False)
    page.goto("/#/models/clicks/compare?a=1&b=2")
    field(page, "later.csv").check()
    press(page, "Evaluate")
    page.wait_for_url(re.compile("#/jobs/"))
    evaluation = site.evaluate("clicks", "later.csv", [1, 2])
    outcome = JobOutcome(state="succeeded", evaluation=evaluation)
    JobQueue(site.state).store.finish(page.url.rpartition("/")[2], outcome)
    expect(page.get_by_role("row", name="The mean label")).to_contain_text("worse")
    press(page, "Promote")
    confirm(page, "in place of version 1", "Promote version 2")
    follow(page, "Compare 1 and 2")
    expect(card(page, "Side by side")).to_be_visible()


def test_a_split_of_three_keeps_its_leader_and_its_values_after_a_promotion(page, server, site):
    make_live(site, 1)
    server.call("PUT", "models/clicks/traffic", {"shares": {"1": 0.34, "2": 0.33, "3": 0.33}})
    server.call("PUT", "models/clicks/scenarios/top", {"verb": "popular"})
    replies = {
        f"w{n}": server.ask("clicks", "popular", user=f"w{n}", scenario="top") for n in range(240)
    }
    events = [
        {"user": user, "item": "i1", "type": "1", "value": 20, "list": reply["list"]}
        for user, reply in replies.items()
        if reply["version"] == 2
    ]
    server.ask("clicks", "events", events=events)
    page.goto("/#/models/clicks/traffic")
    press(page, "Change the split")
    expect(page.get_by_role("alert")).to_contain_text("has these shares already")

    follow(page, "Versions")
    press(page.get_by_role("row", name="Version 2"), "Promote")
    confirm(page, "The traffic split ends", "Promote version 2")
    for _ in range(5):
        server.ask("clicks", "popular", user="after")
    follow(page, "Traffic")
    results = card(page, "Online results")
    expect(results).to_contain_text("Version 2 has the highest rate of '1', and beats every other")
    expect(results).to_contain_text("Value of “1” per user, capped at 20.00")
    expect(results.locator("tbody tr").nth(1).locator("td").nth(1)).to_have_text(str(len(events)))
    field(page, "Scenario").select_option("top")
    expect(results.locator("tbody tr")).to_have_count(3)
    field(page, "Period").select_option("all")
    summary = server.call("GET", "models/clicks/online")["scenarios"][0]["summary"]
    expect(results.locator("p")).to_have_count(len(summary))
    server.call("DELETE", "models/clicks/scenarios/top", status=204)


def test_a_failing_schedule_says_so_and_its_path_can_be_changed(page, server, site):
    parent = site.export("stars", promote=False, bits=8).version
    shutil.copy(site.data / "log.csv", site.data / "nightly.csv")
    job = shop.but(shop.STARS, data={"train": "nightly.csv"}, train={"warm_start": parent})
    server.call("PUT", "models/stars/schedule", {"cron": "0 3 * * *", "job": job})
    make_due(site, "stars", days_ago=2)
    queued = wait_for(lambda: server.call("GET", "models/stars/schedule")["last_job"])
    JobQueue(site.state).store.finish(queued, JobOutcome(state="failed", error="It is cut short."))
    page.reload()
    follow(page, "See the schedule")
    expect(card(page, "Retraining").get_by_role("alert")).to_contain_text("It is cut short.")

    (site.data / "nightly.csv").unlink()
    make_due(site, "stars", days_ago=1)
    expect(card(page, "Retraining")).to_contain_text("was refused")
    follow(page, "Change its data or settings")
    field(page, "The log").fill("missing.csv")
    press(page, "Save")
    confirm(page, "scheduled job of stars", "Change the job")
    expect_error_at(page, "The log", "missing.csv")
    field(page, "The log").fill("log.csv")
    press(page, "Save")
    confirm(page, "scheduled job of stars", "Change the job")
    stored = server.call("GET", "models/stars/schedule")
    assert (stored["job"]["data"]["train"], stored["error"]) == (["log.csv"], None)

    page.goto(f"/#/models/stars/versions/{parent}")
    press(page, "Delete")
    press(page, f"Delete version {parent}")
    confirm(page, "Its schedule needs it", "Close")
    server.call("DELETE", "models/stars/schedule", status=204)


def test_rules_become_a_scenario_that_can_be_tried_changed_and_deleted(page, server):
    rules = {"k": "5", "filter": [{"column": "tags", "test": "in", "value": "g1"}]}
    page.goto(f"/#/explore/next/user?user=u1&rules={quote(json.dumps(rules))}")
    follow(page, "Save as a scenario…")
    field(page, "Name").fill("home")
    press(page, "Save")
    confirm(page, "every call that names home", "Store it")
    follow(card(page, "Scenario home"), "Try it")
    assert len(titles(page, server, "next", "recommend", user="u0", scenario="home")) == 5

    page.goto("/#/models/next/scenarios?edit=home")
    field(page, "Request, as JSON").fill('{"max_per": {"tag": 1}}')
    press(page, "Save")
    confirm(page, "Replace the scenario home?", "Store it")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'tags'?")
    press(page, "Delete")
    confirm(page, "will be refused", "Delete the scenario")
    assert server.call("GET", "models/next/scenarios") == {"scenarios": {}}


def test_drift_names_the_feature_that_has_changed(page, server):
    page.goto("/#/models/stars/drift")
    expect(card(page, "Drift")).to_contain_text("not scored enough rows")
    rows = shop.log(500, seed=3)[["user", "item", "wait"]]
    server.ask("stars", "predict", rows=rows.assign(wait=rows["wait"] + 50).to_dict("records"))
    page.reload()
    expect(card(page, "Drift").get_by_role("note")).to_contain_text("changed a lot: wait.")
