"""What the dashboard does to replicas on PostgreSQL, and its jobs on S3, SQL and Ray."""

import re

import psycopg
from playwright.sync_api import expect

from tests.support import shop
from tests.support.browser import card, confirm, field, follow, press, watched_page
from tests.support.processes import serving, wait_for


def listed(server, **body):
    return [item["id"] for item in server.ask("clicks", "popular", preview=True, **body)["items"]]


def test_hiding_scenarios_and_online_counts_cross_replicas(browser, copied, postgres, monkeypatch):
    monkeypatch.setenv("SHARDREC_DATABASE_URL", postgres.new_database())
    with (
        serving(copied) as api,
        serving(copied, "--role=inference") as one,
        serving(copied, "--role=inference") as other,
        watched_page(browser, api.url) as page,
    ):
        replicas = (one, other)
        best = listed(api)[0]
        page.goto(f"/#/explore/clicks/similar?item={best}")
        press(page, "Hide")
        confirm(page, "leaves every list", "Hide it")
        wait_for(lambda: all(best not in listed(each, k=500) for each in replicas))

        page.goto("/#/models/clicks/scenarios")
        field(page, "Name").fill("default")
        field(page, "Request, as JSON").fill('{"filter": {"column": "tags", "in": ["g1"]}}')
        press(page, "Save")
        confirm(page, "every list of this model", "Store it")
        wait_for(lambda: all({*map(shop.group, listed(each, k=500))} == {1} for each in replicas))

        follow(page, "Traffic")
        for version in (1, 2):
            field(page, f"Share of version {version}").fill("50")
        press(page, "Split")
        confirm(page, "50% to version 1", "Start the split")
        wait_for(
            lambda: all(each.call("GET", "models/clicks/traffic")["split"] for each in replicas)
        )
        users = [f"v{n}" for n in range(30)]

        def versions_of(server, **body):
            return [server.ask("clicks", "popular", user=u, **body)["version"] for u in users]

        wait_for(lambda: all(2 in versions_of(each, preview=True) for each in replicas))
        versions = versions_of(one)
        assert versions_of(other) == versions
        rows = card(page, "Online results").locator("tbody td")
        counts = [(n, 2 * versions.count(n), versions.count(n)) for n in (1, 2)]
        expect(rows).to_have_text([str(cell) for row in counts for cell in row])

        page.goto("/#/explore/clicks/hidden")
        press(page, "Show again")
        confirm(page, "can then be shown", "Show it")
        route = f"models/clicks/items/{best}"
        wait_for(lambda: not any(each.call("GET", route)["hidden"] for each in replicas))


def test_a_job_on_ray_reads_an_object_and_a_query(browser, here, s3, postgres, monkeypatch):
    address = postgres.new_database()
    monkeypatch.setenv("SHARDREC_CONNECTION_SHOP", address)
    with psycopg.connect(address) as writer:
        writer.execute(
            "CREATE TABLE items AS SELECT 'i' || n AS item, 'Brand ' || n % 4 AS brand "
            "FROM generate_series(0, 159) n"
        )
    s3.put("s3://shop/walks/log.csv", shop.walks().to_csv(index=False).encode())
    with (
        serving(here, "--allow-url", "s3://shop/walks") as server,
        watched_page(browser, server.url) as page,
    ):
        page.goto("/#/train")
        page.get_by_text("Read from a database").click()
        field(page, "Connection").fill("shop")
        field(page, "Query").fill("SELECT * FROM items")
        press(page, "Add the query")
        field(page, "Path").fill("s3://shop/walks/")
        press(page, "Add")
        expect(field(page, "Join SELECT * FROM items")).to_be_checked()
        field(page, "Model").select_option("two_tower")
        press(page, "YAML")
        editor = field(page, "Job file")
        editor.fill(editor.input_value() + "train: {workers: 2, epochs: 2}\n")
        press(page, "Train")
        expect(page.locator(".page-head .badge")).to_have_text("succeeded", timeout=300_000)
        expect(card(page, "Log")).to_contain_text("Epoch 2: loss")
        expect(card(page, "Log")).not_to_contain_text(re.compile("Warning|will fail|fx_tracing"))
        follow(page, "See its report")
        expect(card(page, "Version 1")).to_contain_text("on 2 Ray workers")
        follow(page, "Train again")
        expect(field(page, "Key in SELECT * FROM items")).to_have_value("item")
        page.goto("/#/explore/walks/user?user=u1")
        expect(page.locator(".items .details").first).to_contain_text("Brand")
