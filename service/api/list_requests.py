"""Merges a request with stored scenarios into one call, and checks it against the caller's key.

There are up to three layers: the scenario `default`, the named scenario, and the request. The keys
in `_COMBINED` and the frequency caps apply from every layer, and a request cannot turn off a
scenario's `exclude_seen`. For any other key, the later layer overrides the earlier ones.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from embeddings.keys import canonical_id
from recommender.config.filters import conditions_in
from recommender.errors import ForbiddenError, InputError, NotFoundError, quoted, suggest
from recommender.inference.query import ListCall, Recommendation, UserQuery, Verb
from service.api import list_bodies as bodies
from service.api.bodies import Body
from service.api.grants import ADMIN, Grant

DEFAULT = "default"
MAX_TOKEN_K = 100
MAX_TOKEN_CONDITIONS = 10
Layer = Mapping[str, Any]

_BODIES: dict[Verb, type[Body]] = {
    "recommend": bodies.Recommend,
    "similar": bodies.Similar,
    "together": bodies.Together,
    "popular": bodies.Popular,
    "search": bodies.Search,
}
_KEYS = {verb: {"verb", *body.model_fields} for verb, body in _BODIES.items()}
_DEFAULTS = bodies.Widget()
_OF_VIEWER = frozenset(bodies.Viewer.model_fields)
_PLAIN_KEYS = {"scenario", "verb", "k"}
_REQUIRED = {"similar": "item", "together": "items", "search": "query"}
_OF_TOKENS = {"scenario", "verb", "k", "cursor", "exclude", "candidates", "filter", "fields"}
_OF_TOKENS |= {"history", *_REQUIRED.values()}


def _common(earlier: list[Any], later: list[Any]) -> list[Any]:
    allowed = set(map(canonical_id, earlier))
    return [id for id in later if canonical_id(id) in allowed]


def _with_free_pins(earlier: list[bodies.Pin], later: list[bodies.Pin]) -> list[bodies.Pin]:
    places, ids = {pin.position for pin in earlier}, {canonical_id(pin.id) for pin in earlier}
    free = [pin for pin in later if pin.position not in places and canonical_id(pin.id) not in ids]
    return free + earlier


# The later layer's members come first, so that indexes in errors match the caller's request.
_COMBINED: dict[str, Callable[[Any, Any], Any]] = {
    "filter": lambda earlier, later: later + earlier,
    "exclude": lambda earlier, later: later + earlier,
    "boost": lambda earlier, later: later + earlier,
    "candidates": _common,
    "pin": _with_free_pins,
    "max_per": lambda earlier, later: (
        earlier | {name: min(most, earlier.get(name, most)) for name, most in later.items()}
    ),
}


@dataclass(frozen=True)
class ListRequest:
    """A list request that is merged with its scenarios, but not yet bound to a user."""

    call: ListCall
    scenario: str | None
    rerank: str | None
    grant: Grant

    def for_user(self, user: object) -> ListCall:
        call = self.call
        query = replace(call.query, viewer=user) if call.query.reads_impressions else call.query
        return replace(call, user=replace(call.user, user=user), query=query)

    def shown(self, listed: Recommendation, is_withheld: Callable[[str], bool]) -> Recommendation:
        """Return the list without the parts that would reveal private fields, sales or items."""
        grant, maximized = self.grant, self.call.query.maximize
        if grant.fields is None:
            return listed
        unmatched = {name: each for name, each in listed.unmatched.items() if grant.can_read(name)}
        hides_scores = grant.person or (maximized and not grant.can_read(maximized))
        scores = [0.0] * len(listed.ids) if hides_scores else listed.scores
        if grant.person:
            sent = set(map(canonical_id, [*self.call.items, *self.call.user.history]))
            because = listed.because and [
                replace(each, fields=None) if each.item and is_withheld(each.item) else each
                for each in listed.because
            ]
            listed = replace(
                listed, unknown=[id for id in listed.unknown if id in sent], because=because
            )
        return replace(listed, scores=scores, unmatched=unmatched)


def given_in(body: Body) -> dict[str, Any]:
    """Return the keys that a body sets, except those of `Viewer`.

    A null counts as not set, but a null `item` counts as an unknown item.
    """
    values = vars(body)
    return {
        key: values[key]
        for key in body.model_fields_set - _OF_VIEWER
        if values[key] is not None or key == "item"
    }


@lru_cache(maxsize=4096)
def _stored(text: str) -> Layer:
    return given_in(bodies.Scenario.model_validate(json.loads(text)))


def resolve(
    given: Layer, scenarios: Mapping[str, str], grant: Grant = ADMIN, verb: Verb | None = None
) -> ListRequest:
    """Merge a request with its scenarios, after checking that `grant` allows it.

    `scenarios` maps the names of the model's scenarios to their JSON. `verb` is the route's verb,
    or None if the route has none.
    """
    _require_allowed(given, grant)
    name = given.get("scenario")
    if name is not None and name not in scenarios:
        hint = "" if grant.person else f" {suggest(name, scenarios)}"
        raise NotFoundError(f"there is none called {quoted(name)}.{hint}", "scenario")
    names = dict.fromkeys([DEFAULT, name or DEFAULT])
    texts = tuple(scenarios[each] for each in names if each in scenarios)
    if given.keys() <= _PLAIN_KEYS:
        call, rerank = _plain_call(tuple(given.items()), texts, grant.fields, verb)
    else:
        call, rerank = _call(given, texts, grant.fields, verb)
    return ListRequest(call, name, rerank, grant)


@lru_cache(maxsize=1024)
def _plain_call(
    given: tuple[tuple[str, Any], ...],
    texts: tuple[str, ...],
    readable: frozenset[str] | None,
    verb: Verb | None,
) -> tuple[ListCall, str | None]:
    """Return a cached `_call` for a request that sets only `scenario`, `verb` or `k`.

    Most requests only name a scenario. They share one call object, so a batch of them selects its
    eligible items only once.
    """
    return _call(dict(given), texts, readable, verb)


def _call(
    given: Layer, texts: tuple[str, ...], readable: frozenset[str] | None, verb: Verb | None
) -> tuple[ListCall, str | None]:
    """Return the merged call and the name of its `rerank` model.

    `texts` holds the scenarios' JSON, and `readable` the item fields that the key may read.
    """
    stored, name = list(map(_stored, texts)), given.get("scenario")
    stored_verb = stored[-1].get("verb") if stored else None
    verb = verb or given.get("verb") or stored_verb or "recommend"
    if stored_verb not in (None, verb):
        raise InputError(f"{quoted(name)} is for `{stored_verb}`, not for `{verb}`.", "scenario")
    require_keys_of(verb, given)
    if given.get("cursor") and given.get("offset"):
        raise InputError("give `cursor` or `offset`, not both.", "offset")

    values = _merged([*stored, given], _KEYS[verb])
    if verb in _REQUIRED and _REQUIRED[verb] not in values:
        raise InputError("is required.", _REQUIRED[verb])
    merged = _DEFAULTS.model_copy(update=values)
    caps = [each["frequency_cap"] for each in (*stored, given) if "frequency_cap" in each]
    query = merged.item_query(caps)
    if readable is not None:
        can_read = replace(ADMIN, fields=readable).can_read
        query = replace(query, fields=list(filter(can_read, query.fields)))
    user = UserQuery(
        None, merged.history or (), merged.context, merged.exclude_seen, merged.objective
    )
    items = [merged.item] if verb == "similar" else merged.items or ()
    call = ListCall(verb, query, user, items, merged.window, merged.query or "", readable)
    return call, merged.rerank


def trials(scenario: Layer) -> Iterator[Layer]:
    """Yield test requests that together use every key of a scenario."""
    verbs: list[Verb] = ["recommend", "popular"] if "window" in scenario else ["recommend"]
    for verb in [scenario["verb"]] if "verb" in scenario else verbs:
        values = {"verb": verb, "item": None, "items": [], "query": "", **scenario}
        yield {key: values[key] for key in values.keys() & _KEYS[verb]}


def require_keys_of(verb: Verb, given: Layer) -> None:
    if foreign := given.keys() - _KEYS[verb]:
        raise InputError(f"does not apply to `{verb}`.", min(foreign))


def _merged(layers: Sequence[Layer], keys: set[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in layers:
        if layer is layers[-1] and values.get("exclude_seen"):  # a caller cannot undo it
            layer = {key: value for key, value in layer.items() if key != "exclude_seen"}
        for key in layer.keys() & keys:
            is_combined = key in values and key in _COMBINED
            values[key] = _COMBINED[key](values[key], layer[key]) if is_combined else layer[key]
    return values


def _require_allowed(given: Layer, grant: Grant) -> None:
    if grant.person:
        if given.get("scenario", DEFAULT) == DEFAULT:
            raise ForbiddenError("a token must name a scenario other than `default`.", "scenario")
        if foreign := given.keys() - _OF_TOKENS:
            raise ForbiddenError("a token may not send this. Put it in the scenario.", min(foreign))
        if given.get("k", 0) > MAX_TOKEN_K:
            raise ForbiddenError(f"a token may ask for {MAX_TOKEN_K} items at a time.", "k")
        conditions = conditions_in(given.get("filter", ()))
        # Each new separator would make the server parse a whole column again.
        if len(conditions) > MAX_TOKEN_CONDITIONS or any(each.separator for each in conditions):
            message = f"a token may send {MAX_TOKEN_CONDITIONS} conditions, with no `separator`."
            raise ForbiddenError(message, "filter")
    if "rerank" in given:
        grant.require_model(given["rerank"], "rerank")
    if grant.fields is not None:
        for key, column in _named_columns(given):
            grant.require_readable(column, key)


def _named_columns(given: Layer) -> Iterator[tuple[str, str]]:
    """Yield (request key, column) for each item column whose values the reply could reveal."""
    for key in ("fields", "max_per"):
        yield from ((key, column) for column in given.get(key, ()))
    if "maximize" in given:
        yield "maximize", given["maximize"]
    yield from (("filter", each.column) for each in conditions_in(given.get("filter", ())))
    for boost in given.get("boost", ()):
        yield from (("boost", each.column) for each in conditions_in(boost.filter))
