"""What both clients do around a request: build it, read its reply, and decide on a retry."""

import os
import random
from collections.abc import AsyncIterator, Iterator
from typing import IO, Any

import httpx

from shardrec_client import errors
from shardrec_client.calls import Call, without_none

DEFAULT_URL = "http://127.0.0.1:8000"
SLOW_SECONDS = 300.0
BLOCK_BYTES = 1 << 20
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5.0
_PASSING_STATUSES = (502, 503, 504)
_ERRORS = {
    400: errors.InvalidRequestError,
    401: errors.AccessError,
    403: errors.AccessError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    413: errors.InvalidRequestError,
    422: errors.InvalidRequestError,
}

_ARCHIVE = "application/x-tar"

Outcome = httpx.Response | httpx.RequestError


def http_settings(url: str, key: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for an httpx client.

    The key is sent as UTF-8 bytes: the server compares it so, and httpx accepts only ASCII in a
    str.
    """
    key = (key or "").strip()
    if not key.isprintable():  # httpx's own error would quote the key
        raise ValueError("The key has a line break or another control character.")
    headers = httpx.Headers(options.get("headers"))
    if key:
        headers.update({b"Authorization": f"Bearer {key}".encode()})
    try:
        base_url = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        raise ValueError("The server's address is not a URL.") from None
    return options | {"base_url": base_url, "headers": headers}


def build_request(
    http: httpx.Client | httpx.AsyncClient,
    call: Call[Any],
    timeout: float,
    file: IO[bytes] | None = None,
    blocks: Iterator[bytes] | AsyncIterator[bytes] | None = None,
) -> httpx.Request:
    """Build the httpx request. For an upload, pass the `file` and the `blocks` that read it."""
    headers = dict(call.headers)
    content: Any = blocks
    if file is not None:
        headers["Content-Length"] = str(file.seek(0, os.SEEK_END))
        file.seek(0)
    elif call.body is not None:
        headers["Content-Type"] = "application/json"
        content = call.encoded_body
    seconds = max(timeout, SLOW_SECONDS) if call.is_slow else timeout
    return http.build_request(
        call.method,
        call.path,
        content=content,
        params=without_none(**call.query),
        headers=headers,
        timeout=httpx.Timeout(seconds, connect=timeout),
    )


def is_archive(response: httpx.Response) -> bool:
    return response.status_code == 200 and response.headers.get("content-type") == _ARCHIVE


def pause_before_retry(call: Call[Any], outcome: Outcome, attempt: int) -> float | None:
    """Return the seconds to wait before a retry, or None if the call must not be sent again.

    The pause is exponential backoff with jitter. A call that has timed out is not retried: its
    caller has waited long enough, and the server is busy.
    """
    is_repeatable = call.is_repeatable or call.method == "GET"
    pause = _FIRST_PAUSE_SECONDS * 2**attempt * random.uniform(0.5, 1)
    if isinstance(outcome, httpx.Response):
        may_retry = is_repeatable and outcome.status_code in _PASSING_STATUSES
        asked = outcome.headers.get("retry-after", "")
        pause = max(pause, int(asked)) if asked.isdecimal() else pause
    elif isinstance(outcome, httpx.ConnectError):
        may_retry = True  # nothing was sent
    else:
        is_broken = isinstance(outcome, httpx.NetworkError | httpx.RemoteProtocolError)
        may_retry = is_repeatable and is_broken
    return min(pause, _LONGEST_PAUSE_SECONDS) if may_retry else None


def reply_of(outcome: Outcome, url: httpx.URL) -> Any:
    """Return the parsed JSON, the text, or None for no content. Raise for any other outcome."""
    if isinstance(outcome, httpx.RequestError):
        is_late = isinstance(outcome, httpx.TimeoutException)
        cause = "it did not answer in time" if is_late else str(outcome).rstrip(".")
        message = f"Cannot reach {_shown(url)}: {cause or 'the connection was lost'}."
        raise errors.UnreachableError(message) from outcome

    status = outcome.status_code
    kind = outcome.headers.get("content-type", "").partition(";")[0]
    if status == 204 or is_archive(outcome):
        return None
    if outcome.is_success and kind == "text/plain":
        return outcome.text
    try:
        if outcome.is_success and kind == "application/json":
            return outcome.json()
        if kind == "application/problem+json":
            problem = outcome.json()
            error = _ERRORS.get(status, errors.ProblemError)
            request_id = outcome.headers.get("x-request-id")
            raise error(problem["detail"], status, problem.get("field"), request_id)
    except (ValueError, KeyError, TypeError):
        pass  # JSON in another format, as from a gateway
    raise errors.UnreachableError(f"{_shown(url)} answered {status}, and not as shardrec does.")


def _shown(url: httpx.URL) -> str:
    """Return the URL for a message, without any user name or password."""
    return str(url.copy_with(userinfo=b"")).rstrip("/")
