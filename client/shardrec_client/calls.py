"""`Call` describes a request, and `route` makes it a method of the sync and async clients."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import cached_property, wraps
from pathlib import Path
from typing import IO, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload
from urllib.parse import quote

from shardrec_client.encoding import as_json

Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Call(Generic[Reply]):
    """A request that has not been sent yet."""

    method: str
    path: str
    body: object = None
    query: Mapping[str, Any] = field(default_factory=dict)
    """The query parameters. Those that are None are left out."""
    headers: Mapping[str, str] = field(default_factory=dict)
    open_file: Callable[[], IO[bytes]] | None = None
    """Opens a file to send in place of `body`. Each attempt opens it again."""
    save_to: Path | None = None
    """The file for a reply that may be too large for memory."""
    is_repeatable: bool = False
    """Whether the request is idempotent, and so safe to retry. Every GET counts as such."""
    is_slow: bool = False
    """Whether the server reads data or loads a model before it answers."""

    @cached_property
    def encoded_body(self) -> bytes:
        """The body as JSON. It is cached because an iterator in the body cannot be read twice."""
        return as_json(self.body)


class Sender(Protocol):
    """The sync client."""

    def _send(self, call: Call[Any]) -> Any: ...


class AsyncSender(Protocol):
    """The async client."""

    async def _send_async(self, call: Call[Any]) -> Any: ...


class route(Generic[Arguments, Reply]):
    """Decorates a method that returns a `Call`. On a client, that method then sends the call."""

    def __init__(self, describe: Callable[Concatenate[Any, Arguments], Call[Reply]]) -> None:
        self.describe = describe

    @overload
    def __get__(self, client: None, owner: type) -> Callable[..., Call[Reply]]: ...
    @overload
    def __get__(self, client: Sender, owner: type) -> Callable[Arguments, Reply]: ...
    @overload
    def __get__(
        self, client: AsyncSender, owner: type
    ) -> Callable[Arguments, Coroutine[Any, Any, Reply]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        if client is None:
            return self.describe
        describe = self.describe.__get__(client)

        @wraps(describe)
        def send(*arguments: Any, **options: Any) -> Any:
            return client._send(describe(*arguments, **options))

        @wraps(describe)
        async def send_async(*arguments: Any, **options: Any) -> Any:
            return await client._send_async(describe(*arguments, **options))

        return send_async if hasattr(client, "_send_async") else send


def path_of(*parts: object) -> str:
    """Join the parts into a path under /v1.

    Each part is escaped so that it stays one segment. That includes dots, since httpx would resolve
    a bare `..`.
    """
    escaped = [quote(str(part), safe="").replace(".", "%2E") for part in parts]
    if not all(escaped):
        raise ValueError("A name or an id is empty.")
    return "/v1/" + "/".join(escaped)


def without_none(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
