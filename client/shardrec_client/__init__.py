"""A client for a shardrec server. These names are public: none may be renamed or removed.

The methods of the clients, and the types in `inputs` and `replies`, are public too.
"""

from shardrec_client import inputs, replies
from shardrec_client.async_client import AsyncClient, AsyncEventBatcher
from shardrec_client.errors import (
    AccessError,
    ConflictError,
    InvalidRequestError,
    JobFailedError,
    NotFoundError,
    ProblemError,
    ShardrecError,
    UnreachableError,
    UnsentEventsError,
)
from shardrec_client.sync_client import Client, EventBatcher

__all__ = [
    "AccessError",
    "AsyncClient",
    "AsyncEventBatcher",
    "Client",
    "ConflictError",
    "EventBatcher",
    "InvalidRequestError",
    "JobFailedError",
    "NotFoundError",
    "ProblemError",
    "ShardrecError",
    "UnreachableError",
    "UnsentEventsError",
    "inputs",
    "replies",
]
