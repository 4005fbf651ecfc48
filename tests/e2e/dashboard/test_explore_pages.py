"""The views that show what a model answers."""

import os
import re
import subprocess
import sys
from datetime import datetime

from playwright.sync_api import expect

from tests.support import shop
from tests.support.browser import (
    KEY,
    card,
    confirm,
    field,
    follow,
    pick,
    press,
    sign_in,
    wait_for_poll,
    watched_page,
)
from tests.support.dashboard import (
    titles,
)
from tests.support.processes import need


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
    expect(card(page, "Popular items, as a fallback")).to_contain_text("No item has the id")
    follow(page, "For a user")
    field(page, "Show what a new user gets").check()
    expect(card(page, "Popular items, as a fallback")).to_contain_text("A new user has no history")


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
    follow(page, "Hidden")
    expect(page.get_by_role("list", name="Hidden").get_by_role("link")).to_have_text([best])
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


def set_rule(page, label, value):
    field(page, label).fill(value)
    page.keyboard.press("Enter")


def test_suggestions_are_the_members_of_a_list_and_each_finds_items(page, server):
    changes = [{"id": f"i{n}", "fields": {"sold_in": ["GB", "a; b"][: n + 1]}} for n in (0, 1)]
    server.call("PATCH", "models/buys/items", {"items": changes})
    page.goto("/#/explore/buys/trending")
    press(page, "Add a filter")
    field(page, "Filter 1: column").select_option("sold_in")
    expect(page.locator("datalist option")).to_have_count(2)
    suggested = page.locator("datalist option").evaluate_all("all => all.map(each => each.value)")
    for value, count in zip(suggested, (2, 1), strict=True):
        set_rule(page, "Filter 1: value", value)
        expect(page.locator(".items li")).to_have_count(count)
    set_rule(page, "Filter 1: value", "FR")
    expect(page.get_by_role("note")).to_have_text("No item has this sold_in: FR")


def test_an_empty_factor_is_no_boost_and_every_cap_holds(page, server):
    page.goto("/#/explore/buys/user?user=u1")
    press(page, "Add a boost")
    set_rule(page, "Boost 1: value", "g2")
    boost = [{"filter": {"column": "tags", "in": ["g2"]}, "factor": 3}]
    titles(page, server, "buys", "recommend", user="u1", boost=boost)
    set_rule(page, "Boost 1: value", "g1")
    set_rule(page, "Boost 1: factor", "")
    expect(card(page, "Rules")).to_contain_text("does not apply until it is filled in")
    titles(page, server, "buys", "recommend", user="u1")
    for number, most in ((1, "1"), (2, "5")):
        press(page, "Add a cap")
        set_rule(page, f"Cap {number}: value", most)
    titles(page, server, "buys", "recommend", user="u1", max_per={"tags": 1})


def test_exploration_and_maximize_are_rules_too(page, server):
    page.goto("/#/explore/next/user?user=u1")
    field(page, "Maximize").select_option("price")
    titles(page, server, "next", "recommend", user="u1", maximize="price")
    field(page, "Exploration").select_option("0.2")
    expect(page.locator(".reason", has_text="Exploration")).to_have_count(2)


def test_a_user_is_found_by_e_mail_and_a_name_is_never_taken_for_an_id(page, server):
    users = [{"id": "u7", "fields": {"email": "buyer7@shop.example"}}]
    server.call("PATCH", "models/stars/users", {"users": users})
    page.goto("/#/explore/stars/user?user=u1")
    pick(page, "Find a user", "nobody@shop.example")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    pick(page, "Find a user", "BUYER7@")
    expect(card(page, "Recommended for user u7")).to_be_visible()
    newest = server.call("GET", "models/stars/users/u7")["history"][-1]
    expect(page.locator(".when").first).to_have_text(f"stars {newest['label']:g}")
    page.goto("/#/explore/clicks/user?user=u7")
    expect(page.locator(".when").first).to_have_text(re.compile("click: (yes|no)"))


def test_a_fallback_gives_its_real_cause(page):
    page.goto("/#/explore/stars/basket?basket=i1&visitor=1")
    expect(page.get_by_role("note")).to_contain_text("reads no history")
    page.goto("/#/explore/stars/basket?basket=absent")
    expect(page.get_by_role("note")).to_contain_text("knows none of these items")


def test_a_day_is_that_of_the_data_in_any_browser(browser, server):
    newest = server.call("GET", "models/next/users/u3")["history"][-1]["time"]
    day = datetime.fromisoformat(newest)
    assert day.hour > 12  # so that it is the next day in the browser's zone
    with watched_page(browser, server.url, timezone_id="Pacific/Kiritimati") as page:
        page.goto("/#/explore/next/user?user=u3")
        sign_in(page)
        expect(page.locator(".when").first).to_have_text(f"{day:%b} {day.day}, {day.year}")


def test_search_and_an_audience(page, server):
    page.goto("/#/explore/next/search")
    set_rule(page, "Query", "g2")
    pick(page, "Find a user", "u6")
    expect(card(page, "Search")).to_contain_text("Ordered for user u6")
    titles(page, server, "next", "search", query="g2", user="u6")
    follow(page, "Audience")
    pick(page, "Add an item", "i8")
    users = server.ask("next", "audience", items=["i8"], k=20)["users"]
    found = card(page, "Users who may want them").get_by_role("link")
    expect(found).to_have_text([user["id"] for user in users])


def test_a_score_is_in_view_on_a_phone_from_a_sample_or_a_title(page, server):
    page.set_viewport_size({"width": 390, "height": 600})
    page.goto("/#/explore/clicks/score")
    press(page, "Try a sample row")
    expect(page.locator(".score")).to_be_in_viewport(ratio=1)
    pick(page, "Find an item", "item</b> 157")
    expect(field(page, "item")).to_have_value("i157")
    expect(card(page, "A row")).to_contain_text("<b>Item</b> 157")


def test_a_model_without_items_takes_its_sample_from_its_files(page, server, site):
    job = {key: shop.CLICKS[key] for key in ("task", "label")}
    job |= {"name": "bare", "data": {"train": "log.csv"}, "features": {"wait": "number"}}
    site.train(job | {"train": {"epochs": 1}})
    page.reload()
    page.goto("/#/explore/bare")
    press(page, "Try a sample row")
    expect(field(page, "wait")).to_have_value(str(shop.log()["wait"][0]))
    expect(page.locator(".score")).to_be_visible()
