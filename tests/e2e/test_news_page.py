"""Runs the commands of docs/news.md, as they are written."""

import json

from tests.support import news
from tests.support.manual import blocks_of, ids, run
from tests.support.processes import need, serving


def test_every_command_does_what_the_page_says(here):
    need("curl")
    need("jq")
    before, after = blocks_of("news.md")
    news.small_site().write(here.data)
    summary = run(here, before)
    assert "sent as live events" in summary and "Counts have half-lives of" in summary
    with serving(here) as server:
        output = run(here, after, server.url.removeprefix("http://"))
        nightly = server.call("GET", "models/news/schedule")["job"]
        ended = server.job_when(
            server.call("POST", "jobs", nightly, 202)["id"], "succeeded", "failed"
        )
        assert ended["state"] == "succeeded", ended["error"]
        listed = ids(server.ask("news", "popular", k=1000))

    replies = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    published, page, shown, clicked, _, _, later, _, stranger, trending, _ = replies
    assert published["new_items"] == ["final", "budget"] and not published["new_fields"]
    assert [item["because"]["source"] for item in page["items"]].count("explore") == 1
    assert (shown["accepted"], clicked["accepted"], clicked["unknown_lists"]) == (10, 1, [])
    assert len(ids(later)) == 10 and not set(ids(later)) & set(ids(page))
    assert ids(stranger)[0] == ids(trending)[0] == "final"
    assert "final" in listed and "budget" not in listed
