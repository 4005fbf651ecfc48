"""The events that a batcher has taken and the server has not yet confirmed."""

import json
import logging
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from itertools import islice

from shardrec_client.calls import without_none
from shardrec_client.encoding import as_json, as_plain
from shardrec_client.errors import InvalidRequestError, ShardrecError, UnsentEventsError
from shardrec_client.inputs import Event

MAX_BATCH = 10_000  # the server's limit
MAX_WAITING = 100_000
MAX_EVENT_BYTES = 1 << 16
_BATCH_BYTES = 4 << 20
logger = logging.getLogger("shardrec_client")

OnRefused = Callable[[Event, InvalidRequestError], object]


def log_refused(event: Event, error: InvalidRequestError) -> None:
    logger.error("An event was refused, and is left out: %s The event: %r", error, event)


def has_id(event: Mapping[str, object]) -> bool:
    """Return whether the event has an id. The server treats a blank id as none."""
    return event.get("id") is not None and bool(str(event["id"]).strip())


class EventQueue:
    """A queue of unconfirmed events. Any thread may `add`, but only one at a time may send.

    A batch stays in the queue until the server has accepted or refused its events.
    """

    def __init__(self, batch_size: int, seconds: float, on_refused: OnRefused) -> None:
        if not 1 <= batch_size <= MAX_BATCH:
            raise ValueError(f"`batch_size` should be from 1 to {MAX_BATCH:,}.")
        if not seconds > 0:
            raise ValueError("`seconds` should be above 0.")
        self.seconds = seconds
        self._batch_size = batch_size
        self._on_refused = on_refused
        self._waiting: deque[bytes] = deque()
        """The events as JSON, so that a value which cannot be sent fails in the caller's `add`."""
        self._has_failed = False
        self.is_closed = False

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def is_full(self) -> bool:
        return len(self) >= MAX_WAITING

    @property
    def is_due(self) -> bool:
        """Whether a full batch should be sent ahead of the timer. After a failure it is not."""
        return len(self) >= self._batch_size and not self._has_failed

    def add(self, event: Event) -> None:
        """Queue an event, with a default id and time.

        The id makes it safe to send twice. The time keeps a delay in sending from changing when the
        event is recorded to have happened.
        """
        if self.is_closed:
            raise RuntimeError("The batcher is closed.")
        given = without_none(**as_plain(event))
        if not has_id(given):
            given["id"] = uuid.uuid4().hex
        encoded = as_json({"time": time.time(), **given})
        if len(encoded) > MAX_EVENT_BYTES:
            raise ValueError(f"An event should be at most {MAX_EVENT_BYTES >> 10} KiB of JSON.")
        self._waiting.append(encoded)

    def clear(self) -> None:
        self._waiting.clear()

    def next_batch(self) -> list[Event]:
        batch = []
        size = 0
        for encoded in list(islice(self._waiting, self._batch_size)):
            size += len(encoded)
            if size > _BATCH_BYTES:
                break
            batch.append(json.loads(encoded))
        return batch

    def confirm(self, batch: list[Event]) -> int:
        """Remove a batch that the server has accepted. Return the number of events removed."""
        self._has_failed = False
        for _ in batch:
            self._waiting.popleft()
        return len(batch)

    def leave_out(self, batch: list[Event], error: InvalidRequestError) -> int:
        """Remove the event that `error` names, pass it to `on_refused`, and return 1.

        The server accepts all of a batch or none, so the other events stay queued. If `error` names
        no event, raise it.
        """
        named = re.match(r"events\[(\d+)\]", error.field or "")
        if named is None:
            raise error
        place = int(named[1])
        del self._waiting[place]
        try:
            self._on_refused(batch[place], error)
        except Exception:
            logger.exception("`on_refused` has failed.")
        return 1

    def note_failure(self, error: ShardrecError) -> None:
        if not self._has_failed:
            logger.warning("Events cannot be sent just now, and are kept: %s", error)
        self._has_failed = True

    def hand_back(self, error: ShardrecError) -> UnsentEventsError:
        events = [json.loads(encoded) for encoded in list(self._waiting)]
        self.clear()
        return UnsentEventsError(f"{len(events):,} of the events were not sent: {error}", events)
