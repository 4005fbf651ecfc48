"""The client for S3 and S3-compatible stores. It converts their errors to shardrec's."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from http import HTTPStatus
from typing import IO, Any

from recommender.errors import InputError, UnavailableError, quoted

SCHEME = "s3://"
ATTEMPTS = 5
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_PART_BYTES = 16 << 20  # an object has at most 10,000 parts, and an upload may be 100 GiB
_KEYS_ADVICE = (
    "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or to use this machine's role set "
    "AWS_EC2_METADATA_DISABLED=false."
)
_creating = threading.Lock()


class StoreAwayError(UnavailableError):
    """The object store cannot be reached."""


class RefusedError(InputError):
    """The object store has refused a request."""


def object_path(url: str, key: str) -> str:
    """Return `bucket/folder/name` for an s3:// URL. `key` is the setting that errors name.

    `..` is refused, because a store may resolve it and so leave an allowed prefix.
    """
    bucket, *parts = url.removeprefix(SCHEME).rstrip("/").split("/")
    if not _BUCKET.fullmatch(bucket):  # not quoted, since it may hold a password
        raise InputError(
            "an s3:// address starts with a bucket's name. Keys go in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, and the store's address in AWS_ENDPOINT_URL.",
            key,
        )
    if {"", ".", ".."} & set(parts) or "\\" in url:
        raise InputError(f"{quoted(url)} has an empty part, `.`, `..` or a backslash.", key)
    return "/".join([bucket, *parts])


def require_prefix(url: str, key: str) -> None:
    if not url.startswith(SCHEME) or re.search(r"[*?\[]", object_path(url, key)):
        raise InputError("should be a bucket or a folder, such as s3://shop/orders.", key)


def address(path: str) -> dict[str, str]:
    """Return the `Bucket` and `Key` arguments of the client for an object's path."""
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


@contextmanager
def requesting(action: str) -> Iterator[Any]:
    """Yield the client, which retries by itself. `action` completes the sentence "Cannot ...".

    An object that does not exist, or does not have the requested ETag, raises FileNotFoundError.
    The store's own error text is left out of errors, because it can hold an access key id and a
    signature.
    """
    from boto3.exceptions import RetriesExceededError
    from botocore import exceptions

    away = f"Cannot {action}: the connection to the store failed"
    try:
        yield _client()
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
        if status in (404, 412, 416):
            raise FileNotFoundError(f"Cannot {action}: it does not exist.") from None
        if status >= 500 or status in (408, 429):
            raise StoreAwayError(f"{away} (status {status}).") from None
        advice = _KEYS_ADVICE if status in (401, 403) else "Check AWS_ENDPOINT_URL and AWS_REGION."
        answer = f"{status} {HTTPStatus(status).phrase}" if status in set(HTTPStatus) else status
        raise RefusedError(f"Cannot {action}: the store answered {answer}. {advice}") from None
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        RetriesExceededError,
    ) as error:
        raise StoreAwayError(f"{away} ({type(error).__name__}).") from None
    except exceptions.BotoCoreError as error:
        raise RefusedError(f"Cannot {action}: {type(error).__name__}. {_KEYS_ADVICE}") from None


def head(path: str) -> dict[str, Any] | None:
    """Return an object's metadata, or None if it does not exist."""
    try:
        with requesting(f"read {SCHEME}{path}") as client:
            return dict(client.head_object(**address(path)))
    except FileNotFoundError:
        return None


def read(path: str, **conditions: str) -> bytes:
    """Return an object's bytes. The client does not retry a reply that is cut off, so this does."""
    attempt = 0
    while True:
        body = None
        try:
            with requesting(f"read {SCHEME}{path}") as client:
                body = client.get_object(**address(path), **conditions)["Body"]
                return bytes(body.read())
        except StoreAwayError:
            attempt += 1
            if body is None or attempt == ATTEMPTS:
                raise


def upload(source: IO[bytes], path: str, metadata: dict[str, str] | None = None) -> None:
    """Upload an object, which appears whole or not at all. `source` need not be seekable."""
    from boto3.s3.transfer import TransferConfig

    config = TransferConfig(_PART_BYTES, max_concurrency=4, multipart_chunksize=_PART_BYTES)
    config.max_in_memory_upload_chunks = 4
    with requesting(f"write {SCHEME}{path}") as client:
        extra = {"Metadata": metadata or {}}
        client.upload_fileobj(source, **address(path), ExtraArgs=extra, Config=config)


def listing(folder: str, recursive: bool = True) -> Iterator[dict[str, Any]]:
    """Yield the objects in a folder, each with its `Path`. A subfolder has only that key."""
    bucket, _, prefix = f"{folder}/".partition("/")
    options = {} if recursive else {"Delimiter": "/"}
    try:
        with requesting(f"list {SCHEME}{folder}") as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix, **options):
                for entry in page.get("CommonPrefixes", ()):
                    yield {"Path": f"{bucket}/{entry['Prefix'].removesuffix('/')}"}
                for entry in page.get("Contents", ()):
                    if not entry["Key"].endswith("/"):  # some tools mark folders this way
                        yield entry | {"Path": f"{bucket}/{entry['Key']}"}
    except FileNotFoundError:
        return


def require_bucket(path: str, key: str) -> None:
    """Refuse a bucket that does not exist. Some stores would create a mistyped one."""
    bucket = address(path)["Bucket"]
    try:
        with requesting(f"write {SCHEME}{path}") as client:
            client.head_bucket(Bucket=bucket)
    except FileNotFoundError:
        raise InputError(f"there is no bucket {quoted(bucket)}.", key) from None
    except RefusedError:
        return  # the credentials may allow writing but not listing


def _client() -> Any:
    # Without this, the SDK would look for credentials and a region at a cloud metadata address.
    if not os.environ.get("AWS_EC2_METADATA_DISABLED"):
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    # An embedded Ray has its own HOME, so set these paths for its tasks to inherit.
    os.environ.setdefault("AWS_SHARED_CREDENTIALS_FILE", os.path.expanduser("~/.aws/credentials"))
    os.environ.setdefault("AWS_CONFIG_FILE", os.path.expanduser("~/.aws/config"))
    with _creating:
        return _client_for(frozenset(each for each in os.environ.items() if "AWS_" in each[0]))


@lru_cache(maxsize=1)
def _client_for(settings: frozenset[tuple[str, str]]) -> Any:
    """Create the client. The SDK reads the environment itself; `settings` is the cache key."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    logging.getLogger("botocore").setLevel(logging.WARNING)  # keeps them out of Ray's job log
    session = boto3.Session(region_name=dict(settings).get("AWS_REGION"))
    config = Config(
        connect_timeout=5,
        read_timeout=60,
        retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
        max_pool_connections=64,
        signature_version=None if session.get_credentials() else UNSIGNED,  # a public bucket
        # Many other stores refuse Amazon's newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        return session.client("s3", config=config)
    except ValueError:
        raise RefusedError("should start with https:// or http://.", "AWS_ENDPOINT_URL") from None
