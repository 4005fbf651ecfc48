"""A newcomer's way through the dashboard: from an empty home and two files to a list."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import orders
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
    watched_page,
)
from tests.support.jobs import Home
from tests.support.processes import processes_of, serving, wait_for


@pytest.mark.parametrize("key", ["", KEY], ids=["no key", "key"])
def test_from_two_files_to_a_list_by_way_of_a_cancelled_job(tmp_path, key):
    home = Home(tmp_path / "home", tmp_path / "root")
    home.data.mkdir()
    orders.write(tmp_path)
    with (
        serving(home, SHARDREC_ADMIN_KEY=key) as server,
        chromium() as browser,
        watched_page(browser, server.url) as page,
    ):
        page.goto("/")
        if key:
            sign_in(page)
        expect(page.get_by_role("heading", name="No models yet")).to_be_visible()
        expect(page.get_by_role("button", name="Sign out")).to_have_count(int(bool(key)))
        follow(page, "Train a model")
        upload_and_read_the_draft(page, tmp_path)
        change_the_job(page)
        cancel_and_resume(page, server, home)

        (job,) = server.call("GET", "jobs")["jobs"]
        given = server.call("GET", f"jobs/{job['id']}/job-file")
        assert given["model"] == {"type": "two_tower", "dim": 8} and given["train"] == {"epochs": 2}
        assert "stock" not in given["features"] and given["basket"] == "order_no"

        follow(page, "See its report")
        expect(card(page, "Version 1")).to_contain_text(re.compile(r"2 epochs .* and a refit"))
        expect(card(page, "Against the baselines")).to_contain_text("Best sellers")
        follow(page, "Try it")
        pick(page, "Find a user", "17851")
        names = card(page, "Recommended for user 17851").locator(".item-name")
        listed = server.ask("shop", "recommend", user="17851", fields=["title"])["items"]
        expect(names).to_have_text([item["fields"]["title"] for item in listed])


def upload_and_read_the_draft(page, folder):
    field(page, "Upload files").set_input_files([folder / "products.csv", folder / "orders.csv"])
    chosen = page.get_by_role("list", name="Chosen data").get_by_role("listitem")
    expect(chosen).to_contain_text([re.compile("^log.*orders"), re.compile("^side.*products")])
    expect(page.get_by_role("cell", name="tea set0 piece0")).to_be_visible()
    expect(field(page, "User")).to_have_value("customer")
    expect(field(page, "Time")).to_have_value("ordered_at")
    expect(card(page, "3. Check the job")).to_contain_text("a user comes back for an item")
    expect(card(page, "3. Check the job")).to_contain_text("Left out: it is constant")


def change_the_job(page):
    field(page, "Name").fill("my shop")
    field(page, "stock").uncheck()
    press(page, "Train")
    expect_error_at(page, "Name", "letters, digits")
    field(page, "Name").fill("shop")
    field(page, "Model").select_option("two_tower")
    page.reload()
    expect(field(page, "Name")).to_have_value("shop")

    press(page, "YAML")
    editor = field(page, "Job file")
    text = editor.input_value().replace("two_tower", "two_tower\n  dim: 8") + "train: {epochs: 2}\n"
    editor.fill(text.replace("ordered_at", "orderd_at"))
    press(page, "Train")
    expect_error_at(page, "Job file", "Did you mean 'ordered_at'?")
    selected = editor.evaluate("area => area.value.slice(area.selectionStart, area.selectionEnd)")
    assert selected == "  column: orderd_at"
    editor.fill(text)
    press(page, "Form")
    expect(field(page, "Model")).to_have_value("two_tower")
    page.get_by_role("button", name="Train", exact=True).dblclick()


def cancel_and_resume(page, server, home):
    def runner():
        theirs = [each for each in processes_of(home) if "service.jobs.runner" in each.cmdline()]
        return theirs and theirs[0]

    # It is held, so that it cannot finish before the browser has cancelled it.
    process = wait_for(runner)
    process.suspend()
    state = page.locator(".page-head .badge")
    try:
        expect(state).to_have_text("running")
        (job,) = server.call("GET", "jobs")["jobs"]
        press(page, "Cancel")
        confirm(page, f"Cancel job {job['id']} of shop?", "Cancel the job")
    finally:
        process.resume()
    expect(state).to_have_text("cancelled")
    press(page, "Resume")
    confirm(page, f"Resume job {job['id']} of shop?", "Resume the job")
    expect(state).to_have_text("succeeded")
    expect(page.get_by_role("img", name="Training loss")).to_be_visible()
    expect(page.get_by_role("img", name="Validation NDCG@10 of the network")).to_be_visible()
    expect(card(page, "Log")).to_contain_text(re.compile(r"\d\dZ Epoch 2: loss .*Z Refit", re.S))
    expect(card(page, "Log")).not_to_contain_text("Warning")
    expect(card(page, "Log")).to_contain_text("Published version 1 of shop.")
    expect(page.get_by_role("list", name="Notes")).to_contain_text("validation rows")
    assert server.call("GET", f"jobs/{job['id']}")["started"]
