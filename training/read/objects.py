"""Files in S3, or in any store that speaks its protocol. Every client is made here."""

from __future__ import annotations

import os
import re
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from itertools import takewhile
from typing import IO, TYPE_CHECKING, TypeVar

import pyarrow as pa

from recommender.errors import InputError, ShardrecError, quoted, shortened
from training.read.datafile import DataFile, ReadAt, hive_partitions
from training.read.lakehouse import current_files
from training.read.patterns import has_wildcard, selects

if TYPE_CHECKING:
    from pyarrow.fs import S3FileSystem

SCHEME = "s3://"
MAX_OBJECTS = 100_000
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_CONNECTION_FAULTS = (
    "NETWORK_CONNECTION",
    "TIMEOUT",
    "SLOW_DOWN",
    "UNAVAILABLE",
    "INTERNAL_FAILURE",
)
_ATTEMPTS = 5
_UPLOAD_BYTES = 8 << 20
Answer = TypeVar("Answer")


def object_path(url: str, key: str) -> str:
    """`bucket/folder/name`. A store may resolve `..`, and so step out of an allowed prefix."""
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
    if not url.startswith(SCHEME) or has_wildcard(object_path(url, key)):
        raise InputError("should be a bucket or a folder, such as s3://shop/orders.", key)


def _client() -> S3FileSystem:
    # Or the SDK would look for keys and a region at a cloud metadata address.
    if not os.environ.get("AWS_EC2_METADATA_DISABLED"):
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    # An embedded Ray has a HOME of its own, and its tasks inherit these.
    os.environ.setdefault("AWS_SHARED_CREDENTIALS_FILE", os.path.expanduser("~/.aws/credentials"))
    os.environ.setdefault("AWS_CONFIG_FILE", os.path.expanduser("~/.aws/config"))
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _client_for(settings)


@lru_cache(maxsize=1)
def _client_for(settings: frozenset[tuple[str, str]]) -> S3FileSystem:
    """The SDK finds keys by itself, but does not read these variables."""
    from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

    given = dict(settings)
    return S3FileSystem(
        endpoint_override=given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL"),
        region=given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION"),
        tls_ca_file_path=given.get("AWS_CA_BUNDLE"),
        connect_timeout=10,
        request_timeout=60,
        retry_strategy=AwsStandardS3RetryStrategy(max_attempts=_ATTEMPTS),
    )


def _request(send: Callable[[], Answer], action: str) -> Answer:
    """Put a failure into words. The SDK has retried by then. `action` completes "Cannot ..."."""
    try:
        return send()
    except FileNotFoundError:
        raise
    except (OSError, pa.ArrowException) as error:
        reason = str(error)
    if not any(fault in reason for fault in _CONNECTION_FAULTS):
        raise _refusal(reason, action)
    detail = shortened(reason.rpartition("operation: ")[2].rstrip(". "), 200)
    raise ShardrecError(f"Cannot {action}: the connection to the store failed ({detail}).")


def _refusal(reason: str, action: str) -> InputError:
    """The store's own words are left out: they can hold a key's id and a signature."""
    code = re.search(r"AWS Error ([A-Z_]+( \(HTTP status \d+\))?)", reason)
    advice = "Check AWS_ENDPOINT_URL and AWS_REGION."
    if re.search("ACCESS|SIGNATURE|TOKEN", code[1] if code else ""):
        advice = (
            "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or to use this machine's role set "
            "AWS_EC2_METADATA_DISABLED=false."
        )
    answer = f"answered {code[1]}" if code else "gave no usable answer"
    return InputError(f"Cannot {action}: the store {answer}. {advice}")


@dataclass(kw_only=True)
class ObjectFile(DataFile):
    """Read by ranged requests, so that one which is cut costs only its own range."""

    path: str
    etag: bytes | None

    @staticmethod
    def at(path: str) -> ObjectFile:
        url = SCHEME + path
        with _request(partial(_client().open_input_file, path), f"read {url}") as handle:
            return ObjectFile(
                name=url,
                size=handle.size(),
                identity=url,
                modified=datetime.fromisoformat(
                    handle.metadata()["Last-Modified"].decode()
                ).timestamp(),
                partitions=hive_partitions(path),
                path=path,
                etag=handle.metadata().get("ETag"),
            )

    @contextmanager
    def _reader(self) -> Iterator[ReadAt]:
        def read_at(offset: int, length: int) -> bytes:
            try:
                content: bytes = _request(
                    partial(handle.read_at, length, offset), f"read {self.name}"
                )
            except (InputError, FileNotFoundError):  # a shorter object has no such range
                self._open_unchanged().close()
                raise
            # Arrow cannot make a read conditional on the ETag, so it is asked for afterwards.
            self._open_unchanged().close()
            if len(content) < length:
                raise self.damaged()
            return content

        with self._open_unchanged() as handle:
            yield read_at

    def _open_unchanged(self) -> pa.NativeFile:
        try:
            handle = _request(partial(_client().open_input_file, self.path), f"read {self.name}")
        except FileNotFoundError:
            raise self.changed() from None
        if (handle.size(), handle.metadata().get("ETag")) != (self.size, self.etag):
            raise self.changed()
        return handle


def list_objects(url: str, key: str) -> list[DataFile]:
    """Those that a name, a folder or a glob gives, in the order that a local folder would."""
    from pyarrow.fs import FileSelector

    path = object_path(url, key)
    client = _client()
    paths = [path]
    if not _request(partial(client.get_file_info, path), f"read {url}").is_file:
        folder = "/".join(takewhile(lambda part: not has_wildcard(part), path.split("/")))
        selector = FileSelector(folder, allow_not_found=True, recursive=True)
        listed = _request(partial(client.get_file_info, selector), f"list {url}")
        paths = [info.path for info in listed if info.is_file and selects(path, info.path)]
        folders = defaultdict(list)
        for info in listed:
            folders[info.path.rpartition("/")[0]].append(info.base_name)

        def names_in(name: str) -> list[str]:
            """A table's log lies above a partition's folder, where the key may not list."""
            if "/" in name and not name.startswith(f"{folder.rstrip('/')}/"):
                above = FileSelector(name, allow_not_found=True)
                with suppress(OSError):
                    return [info.base_name for info in client.get_file_info(above)]
            return folders.get(name, [])

        paths = current_files(paths, path, names_in, ObjectFile.at)
    if len(paths) > MAX_OBJECTS:
        raise InputError(f"{quoted(url)} names more than {MAX_OBJECTS:,} objects.", key)
    try:
        return [ObjectFile.at(each) for each in sorted(paths, key=lambda each: each.split("/"))]
    except FileNotFoundError:
        raise InputError(f"an object of {quoted(url)} was removed just now.", key) from None


def require_bucket(url: str, key: str) -> None:
    """Ahead of the work that an upload would crown. Some stores would create a mistyped one."""
    bucket, _, name = object_path(url, key).partition("/")
    if not name or url.endswith("/"):
        raise InputError(f"{quoted(url)} is a folder. Name a file in it.", key)
    try:
        info = _request(partial(_client().get_file_info, bucket), f"write {url}")
    except InputError:
        return  # a key may be allowed to write, and not to list
    if info.type.name == "NotFound":
        raise InputError(f"there is no bucket {quoted(bucket)}.", key)


def upload(source: IO[bytes], url: str, key: str) -> None:
    """The object appears whole, or not at all. Call this from the main thread.

    Arrow completes an upload when its stream is dropped, and cannot abort one. So Ctrl-C must end
    the process at once, and not by an exception.
    """

    def send() -> None:
        source.seek(0)
        stream = _client().open_output_stream(object_path(url, key), compression=None)
        while block := source.read(_UPLOAD_BYTES):
            stream.write(block)
        stream.close()

    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _request(send, f"write {url}")
    finally:
        signal.signal(signal.SIGINT, usual)
