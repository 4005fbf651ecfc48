"""One model's live log up to a serial, in memory, for a process that has no database."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from recommender.log.visitors import SignIn
from recommender.store.live_log import EventPage, LiveRecord
from service.live.settings import max_overlay_events


class LogReader(Protocol):
    """The methods of `LiveLog` that `LogCursor` uses."""

    def heads(self) -> dict[str, int]: ...

    def before_last_events(self, model: str, after: int, until: int, count: int) -> int: ...

    def event_pages(self, model: str, after: int, until: int) -> Iterator[EventPage]: ...

    def records_after(self, model: str, after: int) -> list[LiveRecord]: ...

    def sign_ins_between(self, model: str, after: int, until: int) -> list[SignIn]: ...


@dataclass(frozen=True)
class LogCopy:
    """A `LogReader` that holds just what a new `LogCursor` reads. It ignores query ranges."""

    model: str
    head: int
    pages: list[EventPage]
    records: list[LiveRecord]
    sign_ins: list[SignIn]

    @staticmethod
    def of(log: LogReader, model: str, after: int, head: int) -> "LogCopy":
        if not head:
            return LogCopy(model, 0, [], [], [])
        after = log.before_last_events(model, after, head, max_overlay_events() + 1)
        pages = list(log.event_pages(model, after, head))
        records, sign_ins = log.records_after(model, 0), log.sign_ins_between(model, 0, head)
        return LogCopy(model, head, pages, records, sign_ins)

    def heads(self) -> dict[str, int]:
        return {self.model: self.head}

    def before_last_events(self, model: str, after: int, until: int, count: int) -> int:
        return after

    def event_pages(self, model: str, after: int, until: int) -> Iterator[EventPage]:
        return iter(self.pages)

    def records_after(self, model: str, after: int) -> list[LiveRecord]:
        return self.records

    def sign_ins_between(self, model: str, after: int, until: int) -> list[SignIn]:
        return self.sign_ins
