"""Any combination of rules, against a plain reference that sorts the whole catalogue."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from embeddings.keys import keys_of
from embeddings.serve import topk
from recommender.config.messages import parse
from recommender.errors import InputError
from recommender.inference.query import ItemQuery, UserLists, UserQuery
from service.api.list_bodies import Widget
from service.api.list_requests import given_in, resolve
from tests.support import shop
from tests.support.jobs import Home, with_models_of
from tests.support.live import Live
from training.export import compressor

ITEMS = 1600  # more than two blocks
NUMBERS = np.arange(ITEMS)
TABLE = pd.DataFrame(
    {
        "item": [f"i{n}" for n in NUMBERS],
        "kind": NUMBERS % shop.GROUPS,
        "brand": [f"b{n * 7 % 23}" if n % 11 else None for n in NUMBERS],
        "tags": [f"t{n % 5}|u{n % 9}" for n in NUMBERS],
        "price": NUMBERS * 37 % 100,
    }
).set_index("item")
ROWS = TABLE.to_dict("index")
JOB = shop.BUYS | {
    "data": {"train": "log.csv", "split": {"valid": 0}, "joins": [shop.SIDES[0]]},
    "features": {"kind": "id", "brand": "id", "tags": "ids", "price": "number"},
    "train": {"epochs": 1},
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    TABLE.to_csv(folder / "items.csv")
    log = shop.log(30_000)
    spread = log.item.str[1:].astype(int) + shop.ITEMS * (log.index % (ITEMS // shop.ITEMS))
    log = log.assign(item="i" + spread.astype(str))
    log.query("click == 1").to_csv(folder / "log.csv", index=False)
    home = Home(folder / "home", folder)
    home.train(JOB | {"name": "exact"})
    home.train(JOB | {"name": "blend", "model": {"dim": 16}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compressor, "EXACT_LIMIT", 500)
        assert home.train(JOB | {"name": "faiss"}).search.index == "faiss"
    return home


@pytest.fixture(scope="module", params=["exact", "faiss", "blend"])
def model(request, home):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "faiss":
            patch.setattr(topk, "EXACT_LIMIT", 500)
        yield home.load(request.param)


def query(**body):
    return parse(Widget, body).item_query()


def passes(id, conditions):
    row = ROWS[id]
    return all(
        row["price"] <= each["at_most"] if "at_most" in each else row[each["column"]] in each["in"]
        for each in conditions
    )


def values(id, column):
    value = ROWS[id][column]
    return [] if pd.isna(value) else str(value).split("|")


def reference(order, body, vectors):
    """`order` is every item that the list may hold, as the model ranks them."""

    def boosted(ranked):
        rank, id = ranked
        lifts = [each["factor"] for each in body["boost"] if passes(id, each["filter"])]
        factor = float(np.clip(np.prod(lifts), 1e-12, 1e12))
        return min(rank, 101) / factor, -factor, rank

    pins = {pin["position"]: pin["id"] for pin in body["pin"] if pin["id"] in order}
    rest = [id for _, id in sorted(enumerate(order, 1), key=boosted) if id not in pins.values()]
    counts = Counter()

    def count(id):
        counts.update((column, value) for column in body["max_per"] for value in values(id, column))

    def fits(id):
        caps = body["max_per"].items()
        return all(counts[name, value] < most for name, most in caps for value in values(id, name))

    for id in pins.values():
        count(id)
    listed = []
    while len(listed) < body["offset"] + body["k"]:
        if len(listed) + 1 in pins:
            listed.append(pins.pop(len(listed) + 1))
            continue
        choices = []
        for id in rest:
            if len(choices) == (50 if body["diversity"] and listed else 1):
                break
            if fits(id):
                choices.append(id)
        if not choices:
            listed += [pins[position] for position in sorted(pins)]
            break
        best = 0
        if len(choices) > 1:
            likeness = (vectors(choices) @ vectors(listed[-20:]).T).max(axis=1).clip(0)
            relevance = 1 - np.arange(len(choices)) / 50
            best = ((1 - body["diversity"]) * relevance - body["diversity"] * likeness).argmax()
        listed.append(choices[best])
        rest.remove(choices[best])
        count(choices[best])
    return listed[body["offset"] :][: body["k"]]


IDS = st.sampled_from([*TABLE.index[:200], "unheard-of"])
CONDITIONS = st.one_of(
    st.builds(lambda most: {"column": "price", "at_most": most}, st.sampled_from([0, 5, 50, 90])),
    st.builds(lambda kind: {"column": "kind", "in": [kind]}, st.integers(0, 3)),
    st.builds(lambda n: {"column": "brand", "in": [f"b{n}"]}, st.integers(0, 23)),
)
BOOSTS = st.fixed_dictionaries(
    {
        "filter": st.lists(CONDITIONS, min_size=1, max_size=2),
        "factor": st.sampled_from([0, 0.01, 0.5, 1, 1.5, 4, 20, 1e6]),
    }
)
PINS = st.fixed_dictionaries({"id": IDS, "position": st.integers(1, 40)})
BODIES = st.fixed_dictionaries(
    {
        "k": st.integers(1, 30),
        "offset": st.sampled_from([0, 0, 3, 25, 95]),
        "filter": st.lists(CONDITIONS, max_size=1),
        "exclude": st.lists(IDS, max_size=20),
        "candidates": st.one_of(st.none(), st.none(), st.lists(IDS, max_size=60)),
        "max_per": st.dictionaries(
            st.sampled_from(["kind", "brand", "tags"]), st.sampled_from([1, 2, 30]), max_size=2
        ),
        "diversity": st.sampled_from([0, 0, 0.3, 1]),
        "boost": st.lists(BOOSTS, max_size=3),
        "pin": st.lists(PINS, max_size=3, unique_by=(lambda p: p["id"], lambda p: p["position"])),
    }
)
ROUTES = st.sampled_from(["recommend", "recommend", "stranger", "similar", "together", "popular"])
EXAMPLES = settings(max_examples=60, suppress_health_check=list(HealthCheck))


def caller(model, route):
    recommender = model.recommender
    return {
        "recommend": lambda query: recommender.recommend(UserQuery("u1"), query),
        "stranger": lambda query: recommender.recommend(UserQuery("nobody"), query),
        "similar": lambda query: recommender.similar("i5", query),
        "together": lambda query: recommender.together(["i5", "i9"], query),
        "popular": lambda query: recommender.popular(None, query),
    }[route]


def whole_order(ask, body):
    plain = query(**{key: body[key] for key in ("filter", "exclude", "candidates")})
    return ask(replace(plain, k=ITEMS)).ids


@EXAMPLES
@given(BODIES, ROUTES)
def test_a_list_is_the_reference_s(model, body, route):
    ask = caller(model, route)
    catalogue = model.served.data.catalogue

    def vectors(ids):
        return model.served.item_vectors(catalogue.find(keys_of(ids)))

    order = whole_order(ask, body)
    listed = ask(query(**body)).ids
    expected = reference(order, body, vectors)
    # An index or a blend orders the deep items a little differently when it searches only some.
    alike = order[: 100 if body["boost"] else 1000]
    is_repeatable = model.name == "exact" and route != "similar"
    if not is_repeatable and set(expected + listed) - set(alike):
        assert len(listed) == len(set(listed)) and set(listed) <= set(order)
        if not body["max_per"]:
            assert len(listed) == len(expected)
    else:
        assert listed == expected


@EXAMPLES
@given(BODIES, ROUTES, st.lists(st.integers(1, 70), min_size=2, max_size=4))
def test_pages_of_any_sizes_join_up(model, body, route, sizes):
    ask = caller(model, route)
    whole = ask(query(**body | {"k": sum(sizes)}))
    offsets = np.cumsum([body["offset"], *sizes[:-1]]).tolist()
    pages = [
        ask(query(**body | {"offset": n, "k": k})) for n, k in zip(offsets, sizes, strict=True)
    ]
    assert [id for page in pages for id in page.ids] == whole.ids
    assert [score for page in pages for score in page.scores] == whole.scores


@EXAMPLES
@given(
    BODIES, ROUTES, st.lists(st.integers(1, 30), min_size=2, max_size=3), st.sampled_from([0, 0.2])
)
def test_a_cursor_goes_on_as_an_offset_would_while_nothing_changes(
    model, body, route, sizes, explore
):
    ask, body = caller(model, route), body | {"explore": explore}
    whole = ask(query(**body | {"k": sum(sizes)})).ids
    ids, cursor = [], None
    for k in sizes:
        page = ask(query(**body | {"k": k, "cursor": cursor}))
        ids, cursor = ids + page.ids, page.next
        if cursor is None:
            break
    if body["boost"] or body["max_per"]:  # past the first block, these search among fewer items
        first_block = set(whole_order(ask, body)[:100])
        assert len(ids) == len(set(ids))
        is_repeatable = model.name == "exact" and route != "similar"
        assume(is_repeatable or first_block.issuperset(whole + ids))
    assert ids == whole


@settings(EXAMPLES, max_examples=15)
@given(
    BODIES, st.lists(st.tuples(st.sampled_from(list(TABLE.index[::9])), st.booleans()), max_size=6)
)
def test_a_cursor_repeats_and_skips_nothing_while_events_arrive(
    home, tmp_path_factory, body, changes
):
    live = Live(with_models_of(tmp_path_factory.mktemp("paged"), home), "blend")
    body = body | {"k": 25, "offset": 0, "max_per": {}, "candidates": list(TABLE.index[::9])}
    ids, cursor = [], None
    while True:
        page = live.model.recommender.recommend(UserQuery("u1"), query(**body, cursor=cursor))
        ids, cursor = ids + page.ids, page.next
        if cursor is None:
            break
        live.had("u1", *page.ids[:2])
        if changes:
            id, is_hidden = changes.pop()
            live.item(id, hidden=is_hidden, price=1)
    assert len(ids) == len(set(ids))
    assert set(whole_order(caller(live.model, "recommend"), body)) <= set(ids)


def widget_of(body, route):
    verbs = {"similar": {"item": "i5"}, "together": {"items": ["i5", "i9"]}, "popular": {}}
    return body | ({"verb": route} | verbs[route] if route in verbs else {})


def call_of(widget, scenarios):
    stored = {name: json.dumps(body) for name, body in scenarios.items()}
    return resolve(given_in(parse(Widget, widget)), stored).for_user("u1")


@EXAMPLES
@given(BODIES, BODIES, BODIES, ROUTES)
def test_no_layer_of_a_request_loosens_another(model, default, named, body, route):
    call = call_of(
        widget_of(body, route) | {"scenario": "named"}, {"default": default, "named": named}
    )
    ids = model.recommender.answer(call).ids
    pinned = {pin["id"] for layer in (default, named, body) for pin in layer["pin"]}
    for layer in (default, named, body):
        assert set(ids) <= set(
            whole_order(caller(model, route.replace("stranger", "recommend")), layer)
        )
        for column, most in layer["max_per"].items():
            counts = Counter(
                value for id in ids if id not in pinned for value in values(id, column)
            )
            assert max(counts.values(), default=0) <= most
    alone = call_of(widget_of({}, route) | {"scenario": "named"}, {"named": named})
    assert model.recommender.answer(alone) == model.recommender.answer(
        call_of(widget_of(named, route), {})
    )


@EXAMPLES
@given(st.lists(st.builds(widget_of, BODIES, ROUTES), min_size=2, max_size=4))
def test_a_page_is_its_lists_each_without_the_items_before_it(model, widgets):
    answer, taken = model.recommender.new_page(), []
    for widget in widgets:
        alone = call_of(widget | {"exclude": widget["exclude"] + taken}, {})
        listed = answer(call_of(widget, {}), None)
        assert listed == model.recommender.answer(alone)
        taken += listed.ids
    assert len(taken) == len(set(taken))


def test_the_plain_order_has_each_eligible_item_once_by_falling_score(model):
    ask = caller(model, "recommend")
    pages = [ask(ItemQuery(250, offset=offset)) for offset in range(0, ITEMS, 250)]
    ids = [id for page in pages for id in page.ids]
    data = model.served.data
    seen = data.catalogue.ids(data.log.histories(keys_of(["u1"])).seen.ids)
    assert sorted([*ids, *seen]) == sorted(TABLE.index)
    scores = [score for page in pages for score in page.scores]
    assert scores[:1000] == sorted(scores[:1000], reverse=True)
    if model.name != "blend":
        exact = model.predictor.predict([{"item": id} for id in ids], {"user": "u1"}).scores
        assert np.isin(np.argsort(exact)[-10:], range(12)).mean() >= 0.9


def test_a_large_factor_reaches_the_last_item_and_a_cap_the_last_brand(model):
    ask = caller(model, "recommend")
    last = ask(ItemQuery(ITEMS)).ids[-1]
    lifted = ask(query(boost=[{"filter": {"column": "item", "in": [last]}, "factor": 102}]))
    assert lifted.ids[0] == last
    branded = query(k=100, max_per={"brand": 1}, filter={"column": "brand", "not_in": [None]})
    assert len({ROWS[id]["brand"] for id in ask(branded).ids}) == len(ask(branded).ids) == 23


@pytest.mark.parametrize("name", ["buys", "clicks", "next"])
def test_diversity_brings_in_other_tastes(shop_home, name):
    recommend = shop_home.load(name).recommender.recommend
    plain, diverse = (recommend(UserQuery("u1"), ItemQuery(8, diversity=d)).ids for d in (0, 0.9))
    assert plain[0] == diverse[0]
    assert len(set(map(shop.group, diverse))) > len(set(map(shop.group, plain)))


def test_rules_apply_to_the_reranked_order_and_its_pages_join_up(trained):
    recommender = trained.load("buys").recommender
    ranker = trained.load("stars").predictor

    def ids(**body):
        return recommender.recommend(UserQuery("u2"), query(**body), ranker).ids

    reranked = ids(k=100)
    assert ids(k=30, offset=20) == reranked[20:50]
    lowered = {"filter": {"column": "item", "in": reranked[:1]}, "factor": 0.25}
    expected = [reranked[1], reranked[50], reranked[2], reranked[3], reranked[0]]
    assert ids(k=5, boost=[lowered], pin=[{"id": reranked[50], "position": 2}]) == expected


def test_rules_follow_live_data_and_a_hidden_item_is_not_pinned(shop_home):
    live = Live(shop_home, "next")

    def ids(**body):
        return live.model.recommender.recommend(UserQuery("u1"), query(k=500, **body)).ids

    first, second, third = ids()[:3]
    for id in (first, second):
        live.item(id, maker="acme")
    assert ids(max_per={"maker": 1})[:2] == [first, third]
    live.item("fresh", maker="acme")
    live.item(second, maker="other")
    capped = ids(max_per={"maker": 1})
    assert capped[:2] == [first, second] and "fresh" not in capped

    boost = [{"filter": {"column": "maker", "in": ["other"]}, "factor": 1000}]
    pin = [{"id": "fresh", "position": 2}]
    assert ids(boost=boost, pin=pin)[:3] == [second, "fresh", first]
    live.item(second, maker=None)
    live.item("fresh", hidden=True)
    assert ids(boost=boost, pin=pin) == ids()


def test_a_reply_names_the_ids_that_the_model_lacks(blended):
    recommender = blended.load("next").recommender
    asked = query(
        exclude=["i1", "x"], candidates=["i2", 7.0, "x"], pin=[{"id": "y", "position": 1}]
    )
    reply = recommender.recommend(UserQuery("nobody", ["i3", "z"]), asked)
    assert reply.unknown == ["nobody", "z", "7", "x", "y"]
    assert recommender.recommend(UserQuery("u1"), ItemQuery()).unknown == []
    assert recommender.similar("gone", ItemQuery()).unknown == ["gone"]
    assert recommender.together(["i1", "gone"], ItemQuery()).unknown == ["gone"]
    assert len(recommender.popular(None, ItemQuery(exclude=list(range(5000)))).unknown) == 1000


@pytest.mark.parametrize("k", [4, 90])
def test_for_users_equals_one_call_for_each(blended, k):
    recommender = blended.load("next").recommender
    boost = [{"filter": {"column": "price", "at_most": 20}, "factor": 50}]
    asked = query(
        k=k, offset=2, max_per={"tags": k - 1}, boost=boost, because=True, fields=["title"]
    )
    users = ["u1", "u2", "u3"]
    for each in (UserQuery(exclude_seen=False), UserQuery(history=["i7"])):
        listed = recommender.for_users(users, asked, each)
        alone = UserLists.of([recommender.recommend(replace(each, user=u), asked) for u in users])
        assert listed.ids_by_user == alone.ids_by_user
        assert (listed.fields, listed.because) == (alone.fields, alone.because)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"offset": 10_001}, "offset"),
        ({"diversity": 1.5}, "diversity"),
        ({"max_per": {"tags": 0}}, "max_per.tags"),
        ({"max_per": {"tgs": 1}}, "max_per.tgs"),
        ({"max_per": dict.fromkeys("abcdefghijk", 1)}, "max_per"),
        ({"boost": [{"filter": [], "factor": 2}]}, "boost[0].filter"),
        ({"boost": [{"filter": {"column": "tags", "in": 1}, "factor": -1}]}, "boost[0].factor"),
        (
            {"boost": [{"filter": {"column": "x", "in": 1}, "factor": 2}]},
            "boost[0].filter[0].column",
        ),
        (
            {"boost": [{"filter": {"column": "title", "at_most": 1}, "factor": 2}]},
            "boost[0].filter",
        ),
        ({"boost": [{"filter": {"column": "tags", "in": 1}, "factor": 2}] * 101}, "boost"),
        ({"pin": [{"id": "i1", "position": 0}]}, "pin[0].position"),
        ({"pin": [{"id": "i1", "position": 1}, {"id": "i2", "position": 1}]}, "pin[1].position"),
        ({"pin": [{"id": "i1", "position": 1}, {"id": "i1", "position": 2}]}, "pin[1].id"),
    ],
    ids=range(13),
)
def test_a_bad_rule_is_named(trained, body, field):
    with pytest.raises(InputError) as refusal:
        trained.load("buys").recommender.recommend(UserQuery("u1"), query(**body))
    assert refusal.value.field == field
