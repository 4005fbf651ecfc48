"""An event's value, position and context, and the keys for fresh items, over REST."""

import numpy as np
import pytest

from tests.support import orders


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("recommend", {"explore": 1.5}, "explore"),
        ("popular", {"frequency_cap": {"views": 0, "per": "1h"}}, "frequency_cap.views"),
        ("popular", {"frequency_cap": {"views": 3, "per": "often"}}, "frequency_cap.per"),
        ("events", {"events": [{"user": 1, "item": 1, "value": "9"}]}, "events[0].value"),
        ("events", {"events": [{"user": 1, "item": 1, "position": -1}]}, "events[0].position"),
        (
            "events",
            {"events": [{"user": 1, "item": 1, "context": {"a": "x" * 5000}}]},
            "events[0].context",
        ),
        ("items", {"items": [{"id": 1, "available_from": "soon"}]}, "items[0].available_from"),
    ],
)
def test_a_bad_value_is_refused_by_its_field(site, route, body, field):
    method = "PATCH" if route == "items" else "POST"
    assert site.call(method, f"models/shop/{route}", body, 422)["field"] == field


def test_an_item_shows_when_it_is_available(site):
    item = orders.SKUS[0]
    site.call(
        "PATCH", "models/shop/items", {"items": [{"id": item, "available_until": "2020-02-29"}]}
    )
    shown = site.call("GET", f"models/shop/items/{item}")
    assert (shown["available_from"], shown["available_until"]) == (
        None,
        "2020-03-01T00:00:00+00:00",
    )
    assert item not in site.listed()
    site.call(
        "PATCH", "models/shop/items", {"items": [{"id": item, "available_until": "9999-12-31"}]}
    )
    assert (
        item in site.listed() and site.call("GET", f"models/shop/items/{item}")["available_until"]
    )


def test_an_impression_tires_its_user_and_is_no_result_of_its_list(site):
    reply = site.ask("shop", "popular", user="17850")
    item, cap = reply["items"][0]["id"], {"views": 1, "per": "1h"}
    site.send(
        {"user": "17850", "item": item, "type": "impression", "list": reply["list"]},
        {"user": "17850", "item": reply["items"][1]["id"], "type": "view", "list": reply["list"]},
    )
    assert item not in site.listed(user="17850", frequency_cap=cap)
    assert item in site.listed(user="17851", frequency_cap=cap)
    (version,) = site.call("GET", "models/shop/online")["versions"]
    assert [each["type"] for each in version["events"]] == ["view"]


def test_a_ranking_job_trains_on_the_value_position_and_context_of_recorded_events(empty_site):
    job = {
        "name": "shop",
        "user": "user",
        "item": "item",
        "data": {"events": True},
        "value": "spent",
    }
    job |= {"features": {"device": "id", "position": "id"}, "train": {"epochs": 2}}
    job["labels"] = {
        "click": {"task": "binary", "column": "type", "in": ["click"]},
        "spent": {"task": "regression", "column": "spent"},
    }
    empty_site.call("PUT", "models/shop/schedule", {"cron": "0 0 1 1 *", "job": job})
    random = np.random.default_rng(0)
    events = []
    for number, (user, item, slot, is_phone) in enumerate(
        random.integers([50, 20, 2, 2], size=(3000, 4)).tolist()
    ):
        kind = (
            "click" if random.random() < 0.05 + 0.4 * is_phone + 0.4 * (slot == 0) else "impression"
        )
        event = {
            "user": user,
            "item": item,
            "type": kind,
            "time": 1_700_000_000 + number,
            "position": slot,
        }
        events.append(
            event
            | {
                "value": random.normal(10 + 20 * is_phone, 8),
                "context": {"device": "phone" if is_phone else "desk"},
            }
        )
    empty_site.send(*events)
    empty_site.train(job)
    rows = [
        {"device": "desk", "position": 1},
        {"device": "phone", "position": 1},
        {"device": "phone", "position": 0},
    ]
    outputs = empty_site.ask("shop", "predict", rows=rows, context={"user": 1, "item": 1})[
        "outputs"
    ]
    assert outputs["click"] == pytest.approx([0.05, 0.45, 0.85], abs=0.15)
    assert outputs["spent"] == pytest.approx([10, 30, 30], abs=5)
