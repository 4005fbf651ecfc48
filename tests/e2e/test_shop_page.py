"""Runs the commands of docs/shop.md, as they are written."""

import json

import pandas as pd

from tests.support import orders
from tests.support.manual import blocks_of, ids, run
from tests.support.processes import need, serving


def test_every_command_does_what_the_page_says(here):
    need("curl")
    need("jq")
    before, after = blocks_of("shop.md")
    orders.write(here.data)
    assert "version 1, promoted" in run(here, before)
    with serving(here) as server:
        output = run(here, after, server.url.removeprefix("http://"))
        online = server.call("GET", "models/shop/online")
        traffic = server.call("GET", "models/shop/traffic")

    replies = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    trending, home, similar, with_it, basket, events, stock, schedule, split = replies
    assert {orders.category(id) for id in ids(trending)} == {"christmas"}
    categories = pd.Series([item["fields"]["category"] for item in home["items"]])
    assert len(categories) == 10 and categories.value_counts().max() == 2
    assert "christmas" in set(categories)
    assert home["items"][2]["id"] == "23084" and home["items"][2]["because"]["source"] == "pin"
    assert len(ids(similar)) == 5 and not similar["fallback"]
    assert set(ids(with_it)[:3]) == {"22697", "22698", "22699"}
    assert ids(basket)[:2] == ["22698", "22699"]
    assert (events["accepted"], events["unknown_lists"], stock["new_fields"]) == (1, [], [])
    assert schedule["next"] and split["shares"] == {"1": 0.9, "2": 0.1}

    email = pd.read_csv(here.data / "email.csv", dtype=str)
    assert list(email.columns[4:8]) == ["title", "price", "because_source", "because_item"]
    assert set(email.groupby("user").size()) == {4}
    assert not {"22697", "22699", orders.SKUS[9]} & set(email.item)

    assert "against version 1" in output and "own_items" in output
    assert "No list has been counted yet" in output
    (first,) = online["versions"]
    assert (first["lists"], first["users"], first["anonymous_lists"]) == (5, 1, 1)
    assert [(each["type"], each["lists"]) for each in first["events"]] == [("purchase", 1)]
    assert traffic["split"] is None and len(traffic["earlier_splits"]) == 1
