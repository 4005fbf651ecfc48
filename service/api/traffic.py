"""The routes for A/B tests: the traffic split and its online results."""

import re
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import AfterValidator, BaseModel, Field, StrictFloat

from recommender.config.job import at_most
from recommender.data.frame import fold
from recommender.errors import ConflictError, quoted
from recommender.store.manifest import DamagedError
from service.api.bodies import Body, Revision
from service.api.problems import documented
from service.api.routes import JsonRoute
from service.live.scenario_columns import require_scenario_columns
from service.online.counter import ListCounter
from service.online.results import OnlineResults, online_results
from service.online.store import ListStore
from service.registry.host import ModelHost
from service.registry.loaded import LoadedModel
from service.registry.traffic import MAX_SPLIT_VERSIONS, Split


def _version_key(key: str) -> str:
    if not re.fullmatch("[1-9][0-9]{0,8}", key):
        raise ValueError('should be a version\'s number, such as "3"')
    return key


VersionKey = Annotated[str, AfterValidator(_version_key)]
Share = Annotated[StrictFloat, Field(ge=0, le=1)]


class NewTraffic(Body):
    """How to split a model's users among its versions."""

    shares: Annotated[
        dict[VersionKey, Share],
        Field(min_length=1, max_length=MAX_SPLIT_VERSIONS),
        at_most(MAX_SPLIT_VERSIONS),
    ]
    """The fraction of users for each version number. The fractions must add up to 1."""


class Traffic(BaseModel):
    """The versions that serve traffic. Without a split, the live version has a share of 1."""

    live: int | None
    shares: dict[int, float]
    split: Split | None
    earlier_splits: list[Split]
    notes: list[str] = []


def routes(host: ModelHost, store: ListStore, counter: ListCounter, writable: bool) -> APIRouter:
    router = APIRouter(
        prefix="/v1/models/{name}",
        route_class=JsonRoute,
        tags=["traffic"],
        responses=documented(409, 507),
        dependencies=[Depends(host.registry.catch_up)],
    )
    registry = host.registry

    @router.get("/traffic")
    def show_traffic(name: str) -> Traffic:
        registry.require(name)
        pointer = registry.read_pointer(name)
        split = pointer.split
        return Traffic(
            live=pointer.live,
            shares=split.shares if split else dict.fromkeys(pointer.history[-1:], 1.0),
            split=split,
            earlier_splits=[each for each in reversed(pointer.splits) if each.until],
        )

    @router.get("/online")
    def show_online_results(
        name: str,
        split: Annotated[
            int | None,
            Query(ge=1, lt=2**32, description="A split's id. Defaults to the running split."),
        ] = None,
    ) -> OnlineResults:
        """Return each version's counts of lists and users, and its conversion rates.

        A rate is the fraction of lists that led to one type of event.
        """
        registry.require(name)
        store.create_tables()
        counter.flush()
        return online_results(store, name, registry.read_pointer(name), split)

    if not writable:
        return router

    @router.put("/traffic")
    def split_traffic(name: str, body: NewTraffic, revision: Revision = None) -> Traffic:
        """Split traffic between versions. Each user is always served by the same one.

        The versions are loaded and warmed up first.
        """
        shares = {int(version): share for version, share in body.shares.items()}
        try:
            registry.check_split(name, shares)
            loaded = [host.load(name, version).result() for version in shares]
            for each in loaded:
                require_scenario_columns(registry, name, each.version, each.stored.data)
            if loaded[0].schema.has_catalogue:
                store.create_tables()
            registry.split_traffic(name, shares, revision)
        except DamagedError as error:
            raise ConflictError(str(error)) from None
        host.refresh()
        return show_traffic(name).model_copy(update={"notes": _missing_columns(loaded)})

    @router.delete("/traffic", status_code=204)
    def end_split(name: str, revision: Revision = None) -> None:
        """End the traffic split. All users go back to the live version."""
        registry.end_split(name, revision)
        host.refresh()

    return router


def _missing_columns(models: list[LoadedModel]) -> list[str]:
    """Return a note for each item column that only some versions in a split have.

    A filter on such a column would fail for the users of the other versions.
    """
    columns = {
        model.version: {fold(name): name for name in model.served.data.item_column_names}
        for model in models
        if model.schema.has_catalogue
    }
    of_any = {folded: name for names in columns.values() for folded, name in names.items()}
    return [
        f"Version {version} has no column {quoted(name)} about the item. A list that names it will "
        "be refused for that version's users."
        for version, names in columns.items()
        for folded, name in of_any.items()
        if folded not in names
    ]
