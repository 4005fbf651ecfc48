"""Signing in, keys, erasure, outages and small screens."""

import signal

from playwright.sync_api import expect

from tests.support.browser import (
    card,
    confirm,
    expect_error_at,
    field,
    follow,
    press,
    sign_in,
)
from tests.support.dashboard import (
    MARKUP,
    damaged,
    expect_readable_charts,
    make_live,
)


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
        "models/clicks/scenarios": "textarea",
        "keys": ".scopes",
        "users?id=u1": ".risky",
        "train?model=clicks&version=1": ".features",
        "explore/clicks/audience?basket=i1": "table",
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


def test_a_key_is_shown_once_and_works_until_it_is_revoked(page, server):
    follow(page, "Keys")
    field(page, "Name").fill(MARKUP)
    field(page, "buys").check()
    field(page, "Sites that may use its tokens").fill("shop.example")
    press(page, "Make the key")
    expect_error_at(page, "Sites that may use its tokens", "scheme and a host")
    field(page, "Sites that may use its tokens").fill("https://shop.example")
    press(page, "Make the key")
    headers = {"Authorization": f"Bearer {page.locator('.secret').inner_text()}"}
    server.call("POST", "models/buys/popular", {}, headers=headers)
    server.call("POST", "models/next/popular", {}, 403, headers=headers)
    page.reload()
    expect(page.get_by_role("row", name=MARKUP)).to_contain_text("https://shop.example")
    expect(page.locator(".secret")).to_have_count(0)
    press(page, "Revoke")
    confirm(page, MARKUP, "Revoke the key")
    server.call("POST", "models/buys/popular", {}, 401, headers=headers)


def test_a_user_is_erased_from_every_model(page, server):
    page.goto("/#/explore/next/user?user=u9")
    follow(page, "Erase this user…")
    held_by = card(page, "User u9").get_by_role("link")
    expect(held_by).to_have_text(["buys", "clicks", "next", "stars"])
    press(page, "Erase from all models")
    confirm(page, "Erase the user u9?", "Erase the user")
    expect(card(page, "User u9")).to_contain_text("No model has a user with this id.")
    server.call("GET", "users/u9", status=404)
