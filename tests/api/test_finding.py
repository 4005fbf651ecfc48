"""Search, variants, `maximize` and audiences."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import orders
from tests.support.drafts import draft_of
from tests.support.jobs import copy_of
from tests.support.site import IN_STOCK, site_of

TITLES = {
    "bag": "LUNCH BAG RED RETROSPOT",
    "sign": "OPEN CLOSED METAL SIGN",
    "pen": "Feather pen, hot pink",
    "pencils": "12 pencils, tall tube",
    "film": "Léon: The Professional",
    "shirt": "Men's T-shirt",
    "cream": "L\u2019Oréal hanging cream",
    "green": "静岡の緑茶",
}


@pytest.fixture(scope="module")
def titled(tmp_path_factory, first_day):
    with site_of(copy_of(tmp_path_factory.mktemp("titled"), first_day)) as site:
        for id, title in TITLES.items():
            site.change(id, title=title, stock=1)
        yield site


@pytest.mark.parametrize(
    ("id", "queries"),
    [
        (
            "bag",
            [
                "lunch bags",
                "LUNCH-BAG!",
                "lunhc bag",
                "retrospt",
                "a bag for the lunch",
                "lunch bag kids",
                "retro",
            ],
        ),
        ("film", ["leon", "Le\u0301on", "professionals"]),
        ("shirt", ["mens tshirt", "t shirt", "men's t-shirts"]),
        ("cream", ["loreal", "l'oreal", "oreal", "hangnig"]),
        ("pencils", ["pencil", "12 pencils"]),
        ("green", ["緑茶"]),
        ("22423", ["22423"]),
    ],
)
def test_search_forgives_plurals_accents_punctuation_and_a_typo(titled, id, queries):
    assert {query: titled.listed("search", query=query)[:1] for query in queries} == {
        query: [id] for query in queries
    }


def test_a_word_is_not_found_inside_another(titled):
    assert titled.listed("search", query="pens") == titled.listed("search", query="pen") == ["pen"]
    assert [item["id"] for item in titled.call("GET", "models/shop/items?q=pen")["items"]] == [
        "pen",
        "pencils",
    ]
    for nothing in ("", "?!", "xylophone", "lunch xylophone", "5"):
        assert titled.listed("search", query=nothing) == []


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(
    st.text(st.characters(codec="utf-8") | st.sampled_from(list('"*:\\()-. teabg')), max_size=200)
)
def test_any_text_is_a_query(titled, text):
    assert set(titled.listed("search", query=text)) <= {*TITLES, *orders.SKUS}


def test_search_is_personal_and_follows_rules_and_live_items(site):
    site.send({"user": "fan", "item": "23020"}, {"user": "fan", "item": "23021"})
    assert set(site.listed("search", query="tea", user="fan")[:4]) == set(orders.SKUS[24:28])
    assert "23020" not in site.listed("search", query="tea", user="fan", exclude_seen=True)
    assert site.listed("search", query="set2 piece1") == ["23005"]
    assert site.listed("search", query="set2 piece1", filter=IN_STOCK) == []
    site.change("22423", title="Enamel kettle")
    assert site.listed("search", query="kettles") == ["22423"] and "22423" not in site.listed(
        "search", query="piece0"
    )
    site.call("PATCH", "models/shop/items", {"items": [{"id": "22423", "hidden": True}]})
    assert site.listed("search", query="kettle") == []
    assert [item["id"] for item in site.call("GET", "models/shop/items?hidden=true")["items"]] == [
        "22423"
    ]


def test_maximize_orders_by_chance_times_value(site):
    plain = site.ask("shop", "popular", k=1000, fields=["price"])["items"]
    worth = {item["id"]: item["score"] * float(item["fields"]["price"]) for item in plain}
    site.change("22423", price=None)
    site.change("22697", price=-5)
    worth |= {"22423": 0, "22697": -1}
    assert [worth[id] for id in site.listed(maximize="price")] == sorted(
        worth.values(), reverse=True
    )
    assert site.ask("shop", "recommend", 422, maximize="prize")["field"] == "maximize"


def test_a_list_has_one_variant_of_each_product_and_they_share_their_evidence(site):
    products = site.read("products.csv").assign(parent_sku=None).set_index("sku")
    for sku in ("22423", "22697"):
        products.loc[f"{sku}-blue"] = products.loc[sku]
        products.loc[[sku, f"{sku}-blue"], "parent_sku"] = f"P{sku}"
    site.write("products.csv", products.reset_index())
    assert draft_of(site.home, "orders.csv", "products.csv").job["variant_of"] == "parent_sku"
    site.train(orders.JOB | {"variant_of": "parent_sku"})

    calls = {
        "popular": {},
        "recommend": {"user": "17850"},
        "search": {"query": "tea"},
        "similar": {"item": "22698"},
    }
    before = {verb: site.listed(verb, filter=IN_STOCK, **body) for verb, body in calls.items()}
    assert all("22423" in ids and "22423-blue" not in ids for ids in before.values())
    # Nobody has bought a blue one, and yet it takes the very place of the one that has sold out.
    site.change("22423", stock=0)
    for verb, body in calls.items():
        expected = [id.replace("22423", "22423-blue") for id in before[verb]]
        assert site.listed(verb, filter=IN_STOCK, **body) == expected, verb
    for verb, body in (
        ("similar", {"item": "22423-blue"}),
        ("together", {"items": ["22423-blue"]}),
    ):
        ids = site.listed(verb, **body)
        assert set(ids[:3]) == {"22697", "22698", "22699"} and "22423" not in ids

    site.send({"user": "fan", "item": "22697-blue"})
    assert "22697-blue" in site.listed("recommend", user="fan")
    unseen = site.listed("recommend", user="fan", exclude_seen=True)
    assert "22697" not in unseen and "22698" in unseen[:3]
    first, second = site.ask("shop", "page", widgets=[{"candidates": ["22697"]}, {"k": 500}])[
        "widgets"
    ]
    assert first["items"] and not any(item["id"].startswith("22697") for item in second["items"])
    site.train(orders.JOB | {"variant_of": "parent_sku", "repeats": False, "promote": "always"})
    assert "fan" not in str(site.ask("shop", "audience", items=["22697"], k=1000))
    site.change("22698", parent_sku="P22697")
    assert len({"22697", "22698"} & set(site.listed())) == 1


def test_an_audience_has_the_buyers_of_the_items_and_of_their_like(site):
    buyers = set(site.read("orders.csv").query("sku == '22423'").customer)
    site.send(*({"user": "new", "item": id} for id in ("22697", "22698", "22699")))
    erased = min(buyers)
    site.call("DELETE", f"users/{erased}", status=204)
    reply = site.ask("shop", "audience", items=["22423", "nothing"], k=1000)
    ids = [user["id"] for user in reply["users"]]
    assert buyers.issuperset(ids[: len(buyers) * 3 // 4]) and "new" in ids[: len(ids) // 2]
    assert reply["unknown"] == ["nothing"] and erased not in ids
    assert len(site.ask("shop", "audience", items=["22423"], k=5)["users"]) == 5
    site.ask("shop", "audience", 404, items=["nothing"])

    site.train(orders.JOB | {"repeats": False, "promote": "always"})
    once = [user["id"] for user in site.ask("shop", "audience", items=["22423"])["users"]]
    assert "new" in once[:10] and not buyers & set(once)
