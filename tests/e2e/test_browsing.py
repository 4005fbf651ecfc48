"""The routes by which a person finds files, jobs and users."""

import pytest

from tests.support import shop


def test_a_folder_lists_only_what_a_job_may_read(server, served_home, tmp_path):
    folder = served_home.data / "listed"
    (folder / "Days").mkdir(parents=True)
    for name in ("b.csv", ".env", "_SUCCESS"):
        (folder / name).write_text("a,b\n")
    (folder / "out").symlink_to(tmp_path)
    (folder / "broken").symlink_to("nowhere")
    listing = server.call("GET", "data", params={"folder": "listed"})
    entries = [(entry["path"], entry["bytes"]) for entry in listing["entries"]]
    assert entries == [("listed/b.csv", 4), ("listed/Days", None)] and not listing["more"]
    refused = {"..": 422, "/etc": 422, "listed/out": 422, "a\0": 422, "none": 404, "log.csv": 404}
    for given, status in refused.items():
        assert (
            server.call("GET", "data", None, status, params={"folder": given})["field"] == "folder"
        )

    for number in range(1001):
        (folder / "Days" / f"{number}.csv").touch()
    listing = server.call("GET", "data", params={"folder": "listed/Days"})
    assert len(listing["entries"]) == 1000 and listing["more"]


def test_a_sample_has_the_first_rows_of_each_table(server, served_home):
    (served_home.data / "sampled.csv").write_text(f"id;text\n007;{'x' * 500}\n8;\n")
    log, side = server.call("POST", "samples", {"path": ["log.csv", "sampled.csv"]})["tables"]
    assert log["columns"] == list(shop.log(1).columns) and len(log["rows"]) == 10
    (id, text), (_, blank) = side["rows"]
    assert (id, len(text)) == ("007", 200) and not blank
    assert server.call("POST", "samples", {"path": "../home"}, 422)["field"] == "path"


def test_a_drafts_forms_agree(server):
    draft = server.call("POST", "drafts", {"path": ["log.csv", "items.csv"], "label": "click"})
    from_text = server.call("POST", "job-files", {"text": draft["text"]})
    from_job = server.call("POST", "job-files", {"job": draft["job"]})
    assert from_text["job"] == from_job["job"] and from_text["job"]["label"] == {"column": "click"}
    (unused,) = [each for each in draft["decisions"] if each["key"] == "unused"]
    assert not unused["used"] and f"features.unused: {unused['why']}" in draft["notes"]


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ({}, 422, "Give `text` or `job`"),
        ({"text": "name: a\n  task: b"}, 422, "The job file, line 2"),
        ({"text": "name: !!python/name:os.getcwd"}, 422, "line 1"),
        ({"job": shop.CLICKS | {"promote": "alwys"}}, 422, "promote: "),
        ({"text": "#" * (1 << 20)}, 413, "1 MiB"),
    ],
)
def test_a_bad_job_file_is_not_converted(server, body, status, detail):
    assert detail in server.call("POST", "job-files", body, status)["detail"]


def test_items_are_fetched_by_their_ids(server):
    found = server.call("GET", "models/clicks/items?id=i9&id=none&id=i2&version=2")
    assert [item["id"] for item in found["items"]] == ["i9", "i2"] and found["version"] == 2
    assert server.call("GET", "models/clicks/items?id=i9&q=item", status=422)["field"] == "id"
    too_many = {"id": ["i1"] * 201}
    assert server.call("GET", "models/clicks/items", status=422, params=too_many)["field"] == "id"
