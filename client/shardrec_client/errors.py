"""The client's errors. Each keeps its arguments in `args`, so that a task queue can pickle it."""

from shardrec_client.inputs import Event
from shardrec_client.replies import Job


class ShardrecError(Exception):
    """The base of this package's errors."""

    def __str__(self) -> str:
        return str(self.args[0])


class UnreachableError(ShardrecError):
    """No reply came in time, or the reply was not from shardrec but, for example, from a proxy.

    The server may or may not have done what was asked.
    """


class ProblemError(ShardrecError):
    """An RFC 9457 error response from the server. `field` names the input at fault, if any."""

    def __init__(self, detail: str, status: int, field: str | None, request_id: str | None) -> None:
        super().__init__(detail, status, field, request_id)
        self.detail = detail
        self.status = status
        self.field = field
        self.request_id = request_id


class InvalidRequestError(ProblemError):
    """400, 413 or 422: the request is wrong, or past a limit."""


class AccessError(ProblemError):
    """401 or 403: the key is missing or wrong, or does not allow this route."""


class NotFoundError(ProblemError):
    """404: there is no such model, version, job, item or user."""


class ConflictError(ProblemError):
    """409: the request is well formed, but not possible in the present state."""


class JobFailedError(ShardrecError):
    """The job that was waited for has failed, or was cancelled."""

    def __init__(self, message: str, job: Job) -> None:
        super().__init__(message, job)
        self.job = job


class UnsentEventsError(ShardrecError):
    """A batcher has closed with `events` that the server has not confirmed.

    Each event has an id, so they can be sent again without being counted twice.
    """

    def __init__(self, message: str, events: list[Event]) -> None:
        super().__init__(message, events)
        self.events = events
