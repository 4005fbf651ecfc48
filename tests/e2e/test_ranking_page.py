"""Runs the commands of docs/ranking-team.md, as they are written."""

import json

from tests.support.impressions import biased_log
from tests.support.manual import blocks_of, ids, run
from tests.support.processes import need, serving


def test_every_command_does_what_the_page_says(here):
    need("curl")
    need("jq")
    before, after = blocks_of("ranking-team.md")
    log, _ = biased_log(lists=2400)
    log[:16_000].to_csv(here.data / "impressions.csv", index=False)
    log[16_000:].to_csv(here.data / "later.csv", index=False)
    summary = run(here, before)
    assert all(word in summary.lower() for word in ("auc", "mrr", "linear", "shown", "shuffled"))
    with serving(here) as server:
        output = run(here, after, server.url.removeprefix("http://"))
        model = server.call("GET", "models/clicks")

    replies = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    predicted, explained, listed, events, _, online, drift = replies
    assert all(0 < score < 1 for score in predicted["scores"])
    assert ["item" in each for each in predicted["unknown"]] == [False, False, True]
    assert not any("margin" in each for each in predicted["unknown"][:2])
    assert "clicks_1h" in explained["contributions"][0]
    assert sorted(ids(listed)) == ["i1", "i2", "i3"]
    assert (events["accepted"], events["unknown_types"], events["unknown_lists"]) == (4, [], [])
    assert online["split"] and drift["version"] == 2
    assert (model["live"], model["split"], len(model["versions"])) == (2, None, 3)
