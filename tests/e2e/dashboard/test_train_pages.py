"""The pages that draft, edit and follow jobs."""

import re
import shutil
import zipfile

from playwright.sync_api import expect

from recommender.store.result import CurvePoint
from tests.support import orders, shop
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
    MARKUP,
    add_job,
    expect_readable_charts,
    make_live,
)
from training.progress import Progress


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
    press(page, "Form")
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
    expect(field(page, "Join items.csv")).to_be_checked()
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


def submitted(page, server):
    """Press Train, and return the job file that the server has got."""
    press(page, "Train")
    page.wait_for_url(re.compile("#/jobs/"))
    id = page.url.rpartition("/")[2]
    server.call("POST", f"jobs/{id}/cancel")
    return server.call("GET", f"jobs/{id}/job-file")


def chosen(page):
    return page.get_by_role("list", name="Chosen data").get_by_role("listitem")


def test_the_form_shows_the_roles_that_yaml_has_changed(page, server):
    page.goto("/#/train?path=walks.csv")
    expect(field(page, "User")).to_have_value("user")
    press(page, "YAML")
    editor = field(page, "Job file")
    text = editor.input_value().replace("user: user", "user: item")
    editor.fill(text.replace("item: item", "item: user"))
    expect(field(page, "User")).to_have_count(0)
    press(page, "Form")
    expect(field(page, "User")).to_have_value("item")
    field(page, "items.csv").check()
    expect(field(page, "Join items.csv")).to_be_checked()
    expect(field(page, "User")).to_have_value("item")
    assert submitted(page, server)["user"] == "item"


def test_edits_outlast_a_new_side_table_and_a_change_of_goal_says_what_it_resets(
    page, server, site
):
    log = orders.orders()
    log.loc[::50, "quantity"] = -1
    log.to_csv(site.data / "returns.csv", index=False)
    page.goto("/#/train?path=returns.csv")
    field(page, "Model").select_option("two_tower")
    page.get_by_label("Only rows where quantity").uncheck()
    field(page, "products.csv").check()
    expect(field(page, "Join products.csv")).to_be_checked()
    expect(field(page, "Model")).to_have_value("two_tower")
    job = submitted(page, server)
    assert job["model"] == {"type": "two_tower"} and not job["data"].get("filter")
    assert "title" in job["features"]

    page.goto("/#/train?path=log.csv&goal=recommend&user=user&item=item")
    field(page, "Model").select_option("linear")
    page.get_by_role("radio", name="Predict").check()
    field(page, "Column to predict").select_option("stars")
    expect(card(page, "3. Check the job")).to_contain_text("were reset, because the goal")
    assert "model" not in submitted(page, server)


def test_a_file_that_is_removed_during_an_upload_stays_removed(page, site, tmp_path):
    page.goto("/#/train?path=walks.csv&path=users.csv")
    expect(field(page, "Join users.csv")).to_be_checked()
    (tmp_path / "slow.csv").write_bytes((site.data / "items.csv").read_bytes())
    held = []
    page.route("**/v1/data/slow.csv", lambda route: held.append(route))
    with page.expect_request("**/v1/data/slow.csv"):
        field(page, "Upload files").set_input_files(tmp_path / "slow.csv")
    press(chosen(page).filter(has_text="users.csv"), "Remove")
    expect(chosen(page)).to_have_count(1)
    held[0].continue_()
    expect(chosen(page).locator("b")).to_have_text(["walks.csv", "slow.csv"])


def test_training_again_changes_the_label_and_the_joins_and_types_the_columns(page, server):
    page.goto("/#/train?model=clicks&version=1")
    expect(field(page, "Type of title")).not_to_have_value("id")
    expect(field(page, "title")).not_to_be_checked()
    field(page, "Column to predict").select_option("stars")
    expect(field(page, "Predict")).to_have_value("regression")
    field(page, "Join users.csv").uncheck()
    expect(field(page, "city")).to_have_count(0)
    field(page, "Key in items.csv").select_option("title")
    field(page, "The new version").select_option("never")
    job = submitted(page, server)
    assert (job["task"], job["label"], job["train"]) == (
        "regression",
        {"column": "stars"},
        {"epochs": 3},
    )
    assert [join["key"] for join in job["data"]["joins"]] == [{"item": "title"}]
    assert {"tags", "price", "wait"} <= set(job["features"]) and "city" not in job["features"]


def test_a_zip_shows_its_tables_with_the_log_first_however_large_the_catalogue(page, server, site):
    unsold = "".join(f"x{n},never sold,,1\n" for n in range(20_000))
    (site.data / "large.csv").write_text((site.data / "items.csv").read_text() + unsold)
    with zipfile.ZipFile(site.data / "export.zip", "w") as archive:
        for name in ("large.csv", "users.csv", "walks.csv"):
            archive.write(site.data / name, name)
    page.goto("/#/train?path=large.csv&path=walks.csv")
    expect(chosen(page).first).to_contain_text(re.compile("^log.*walks"))
    press(chosen(page).last, "Make it the log")
    expect(card(page, "2. Say what to learn").get_by_role("alert")).to_contain_text("walks.csv")
    expect(chosen(page).first).to_contain_text(re.compile("^log.*large"))

    page.goto("/#/train?path=export.zip")
    expect(chosen(page).first).to_contain_text(re.compile("^log.*export.zip/walks.csv"))
    press(chosen(page).filter(has_text="users.csv"), "Remove")
    expect(field(page, "Join export.zip/users.csv")).to_have_count(0)
    data = submitted(page, server)["data"]
    assert data["train"] == ["export.zip/walks.csv"]
    assert [join["path"] for join in data["joins"]] == [["export.zip/large.csv"]]


def test_a_first_row_can_be_data_and_its_columns_can_be_named(page, server, site):
    rows = shop.walks()[["user", "item"]].to_csv(index=False, header=False)
    (site.data / "bare.csv").write_text(f"first,only once\n{rows}")
    page.goto("/#/train?path=bare.csv")
    field(page, "The first row names the columns").uncheck()
    expect(page.get_by_role("cell", name="only once")).to_be_visible()
    expect(field(page, "User")).to_have_value("column_1")
    field(page, "Name of column 1 of bare.csv").fill("customer")
    page.keyboard.press("Enter")
    expect(field(page, "User")).to_have_value("customer")
    expect(field(page, "Item")).to_have_value("column_2")
    job = submitted(page, server)
    assert (job["data"]["columns"], job["user"]) == (["customer", "column_2"], "customer")


def test_no_id_is_offered_as_the_time_and_a_bad_row_marks_no_field(page, site):
    error = "log.csv, line 9: it is cut. Fix it, or allow bad rows with `data.max_bad_rows`."
    failed = add_job(site, "failed", error)
    page.goto(f"/#/train?job={failed.id}")
    expect(field(page, "Time").locator("option")).to_contain_text(["None", "at"])
    offered = field(page, "Time").locator("option").all_text_contents()
    assert not {"user", "item", "click"} & set(offered)
    expect(page.locator(".form-error")).to_contain_text("line 9")
    expect(page.locator("[aria-invalid=true]")).to_have_count(0)


def test_replacing_a_model_by_one_of_another_task_says_what_changes(page, site):
    make_live(site, 1)
    page.goto("/#/train?path=walks.csv")
    field(page, "Name").fill("clicks")
    wait_for_poll(page)
    press(page, "Train")
    expect(page.get_by_role("dialog")).to_contain_text(
        "Version 1 predicts a yes or a no from click. The new version recommends item to each user"
    )


def test_a_resumed_job_has_run_for_all_of_its_attempts(page, site):
    job = add_job(site, "cancelled", earlier_seconds=200)
    page.goto(f"/#/jobs/{job.id}")
    expect(page.locator(".facts")).to_contain_text("Ran for3 min 20 s")


def test_the_chosen_files_follow_yaml(page, server, site):
    shop.walks().rename(columns={"wait": "pause"}).to_csv(site.data / "other.csv", index=False)
    page.goto("/#/train?path=walks.csv")
    field(page, "Name").fill("typed")
    press(page, "YAML")
    editor = field(page, "Job file")
    editor.fill(editor.input_value().replace("walks.csv", "other.csv"))
    press(page, "Form")
    expect(chosen(page).locator("b")).to_have_text(["other.csv"])
    expect(page.get_by_role("columnheader", name="pause")).to_be_visible()
    field(page, "items.csv").check()
    expect(field(page, "Join items.csv")).to_be_checked()
    job = submitted(page, server)
    assert (job["name"], job["data"]["train"]) == ("typed", ["other.csv"])


def test_a_stored_job_keeps_its_name_on_a_new_export_and_loses_a_removed_join(page, server, site):
    shutil.copy(site.data / "walks.csv", site.data / "march.csv")
    joins = [{"path": "items.csv", "key": "item"}, {"path": "products.csv", "key": {"item": "sku"}}]
    data = {"train": "walks.csv", "joins": joins}
    features = {"category": "id", "tags": "ids"}
    changes = {"task": "retrieval", "label": None, "data": data, "features": features}
    stored = add_job(site, "cancelled", name="walks", **changes)
    page.goto(f"/#/train?job={stored.id}")
    expect(card(page, "3. Check the job")).to_contain_text("Drafted from")
    press(chosen(page).filter(has_text="products.csv"), "Remove")
    field(page, "march.csv").check()
    press(chosen(page).filter(has_text="march.csv"), "Remove")
    press(chosen(page).filter(has_text="walks.csv"), "Remove")
    field(page, "march.csv").check()
    press(chosen(page).filter(has_text="march.csv"), "Make it the log")
    expect(card(page, "3. Check the job")).to_contain_text("It reads march.csv")
    job = submitted(page, server)
    assert job["name"] == "walks" and set(job["features"]) == {"tags"}
    assert [join["path"] for join in job["data"]["joins"]] == [["items.csv"]]


def test_a_replaced_upload_is_drafted_again_under_the_edits(page, server, site, tmp_path):
    shop.log(3000).to_csv(site.data / "fixed.csv", index=False)
    page.goto("/#/train?path=fixed.csv")
    field(page, "Name").fill("mine")
    shop.log(3000).drop(columns="wait").to_csv(tmp_path / "fixed.csv", index=False)
    expect(field(page, "wait")).to_be_checked()
    field(page, "Upload files").set_input_files(tmp_path / "fixed.csv")
    confirm(page, "Replace fixed.csv?", "Replace")
    expect(field(page, "wait")).to_have_count(0)
    job = submitted(page, server)
    assert job["name"] == "mine" and "wait" not in job["features"]
