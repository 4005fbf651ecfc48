"""The routes that record events and sign-ins, sent by a site's server or by a browser."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fastapi import APIRouter, Response

from embeddings.keys import keys_of
from recommender.errors import ForbiddenError, InputError
from service.api import live_bodies as bodies
from service.api import metrics
from service.api.grants import Grant, Granted
from service.api.problems import documented
from service.api.routes import JsonRoute, reply
from service.live import intake, segment
from service.live.gateway import LiveGateway, placeholders_of
from service.live.sign_ins import NewSignIn

MAX_TOKEN_EVENTS = 100


def routes(live: LiveGateway) -> APIRouter:
    router = APIRouter(
        prefix="/v1/models/{name}",
        route_class=JsonRoute,
        tags=["live"],
        responses=documented(409, 429),
    )

    async def take(name: str, events: Sequence[intake.Given], grant: Grant) -> intake.EventsTaken:
        if grant.person:
            if len(events) > MAX_TOKEN_EVENTS:
                raise ForbiddenError(f"a token may send {MAX_TOKEN_EVENTS} at a time.", "events")
            events = [
                {**each, **grant.person_in(each, f"events[{n}].")} for n, each in enumerate(events)
            ]
        taken = await live.add_events(name, events, is_from_browser=grant.person is not None)
        metrics.count_events(name, taken.accepted, taken.duplicates)
        return taken

    @router.post("/events", response_model=bodies.EventsAccepted)
    async def add_events(name: str, body: bodies.Events, grant: Granted) -> Response:
        """Record users' interactions with items."""
        return reply(**vars(await take(name, body.events, grant)))

    @router.post("/users/{id:text}/merge", status_code=204)
    async def merge(name: str, id: str, body: bodies.Merge, grant: Granted) -> None:
        """Record a sign-in: merge a visitor's anonymous events into this user's history."""
        person = grant.person_in({"user": intake.required_id(id, "id"), "visitor": body.visitor})
        sign_in = intake.read_sign_in(person, placeholders_of(await live.version_to_check_by(name)))
        if sign_in is None:
            raise InputError(
                "A sign-in needs an account and a visitor. Placeholder ids do not count."
            )
        await live.sign_in(name, [sign_in])

    @router.post("/segment", response_model=bodies.SegmentAccepted)
    async def add_segment_calls(name: str, body: bodies.SegmentPayload, grant: Granted) -> Response:
        """Record Segment's `track` and `identify` calls, one at a time or in a `batch`."""
        model = await live.version_to_check_by(name)
        catalogue = model.served.data.catalogue if model else None
        messages = body.get("batch", [body])
        for number, message in enumerate(messages if grant.person is None else ()):
            if message.get("userId") is None and message.get("anonymousId") is None:
                with _in_segments_terms(body, number):
                    raise InputError("is required, unless `anonymousId` is given.", "user")
        found = await asyncio.to_thread(
            segment.translate,
            messages,
            lambda id: catalogue is not None and catalogue.find(keys_of([id]))[0] >= 0,
            model.schema.occasion_columns if model else (),
        )
        if len(found.events) > bodies.MAX_BATCH:
            raise InputError(f"The calls name more than {bodies.MAX_BATCH:,} products.")

        def sign_ins() -> list[NewSignIn]:
            read = []
            for each in found.sign_ins:
                with _in_segments_terms(body, each["message"]):
                    read.append(
                        intake.read_sign_in(each | grant.person_in(each), placeholders_of(model))
                    )
            return list(filter(None, read))

        sign_ins()  # validate first: one bad sign-in rejects the whole batch
        with _in_segments_terms(body, events=found.events):
            taken = await take(name, found.events, grant)
        if signed := sign_ins():  # read again, so sign-ins with no time come after the events
            await live.sign_in(name, signed)
        return reply(**vars(taken), ignored=found.ignored + len(found.sign_ins) - len(signed))

    return router


@contextmanager
def _in_segments_terms(
    body: bodies.SegmentPayload, number: int = 0, events: Sequence[intake.Given] = ()
) -> Iterator[None]:
    """Rewrite an InputError's field as the matching key of a Segment call.

    If the error names one of `events`, the call is the one that this event came from. Otherwise it
    is the call at index `number`.
    """
    try:
        yield
    except InputError as error:
        if error.field in (None, "events"):
            raise
        if event := re.match(r"events\[(\d+)]", str(error.field)):
            number = events[int(event[1])]["message"]
        key = segment.KEYS.get(str(error.field).rpartition("].")[2], "properties")
        raise type(error)(
            error.message, f"batch[{number}].{key}" if "batch" in body else key
        ) from None
