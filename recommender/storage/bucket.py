"""The files of a shardrec home, kept under a prefix in an object store."""

import io
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from recommender.storage import s3

_LATELY_SECONDS = 1.0
_background = ThreadPoolExecutor(1, "bucket")  # one thread, so that writes keep their order
_removals = ThreadPoolExecutor(8, "bucket-removals")


class BucketStorage:
    """The `Storage` of a prefix. It holds no credentials, so it may be sent to a Ray task."""

    def __init__(self, path: str) -> None:
        """Use the objects under `path`, which has the form `bucket/prefix`."""
        self.path = path
        self._unsent: dict[str, bytes] = {}
        self._seen: set[str] = set()
        self._looks: dict[str, tuple[Future[None], float]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return BucketStorage, (self.path,)

    def under(self, name: str) -> "BucketStorage":
        return BucketStorage(f"{self.path}/{name}")

    def read(self, name: str) -> bytes | None:
        with _refusal_as_outage(), suppress(FileNotFoundError):
            return s3.read(f"{self.path}/{name}")
        return None

    def write(self, name: str, content: bytes) -> None:
        with _refusal_as_outage():
            s3.upload(io.BytesIO(content), f"{self.path}/{name}")

    def upload(self, name: str, path: Path) -> None:
        with _refusal_as_outage(), path.open("rb") as file:
            s3.upload(file, f"{self.path}/{name}")

    def download(self, name: str, path: Path) -> None:
        source = f"{self.path}/{name}"
        with (
            _refusal_as_outage(),
            path.open("wb") as file,
            s3.requesting(f"read {s3.SCHEME}{source}") as client,
        ):
            client.download_fileobj(**s3.address(source), Fileobj=file)

    def remove(self, *names: str) -> None:
        """Remove the objects with one request each, as not every store supports bulk deletes."""
        list(_removals.map(_remove, (f"{self.path}/{name}" for name in names)))

    def is_empty(self) -> bool:
        with _refusal_as_outage():
            return not any(s3.listing(self.path))

    def clear(self) -> None:
        with _refusal_as_outage():
            paths = [entry["Path"] for entry in s3.listing(self.path)]
        list(_removals.map(_remove, paths))

    def write_soon(self, name: str, content: bytes) -> None:
        """Write in the background. If writes queue up, only the newest content is sent."""

        def send() -> None:
            newest = self._unsent.pop(name, None)
            if newest is not None:
                self.write(name, newest)

        self._unsent[name] = content
        _background.submit(send)

    def flush(self) -> None:
        _background.submit(int).result()

    def existed_lately(self, name: str) -> bool:
        def look() -> None:
            if self.read(name) is not None:
                self._seen.add(name)

        last, began = self._looks.get(name, (None, 0.0))
        if last is None or (last.done() and time.monotonic() - began > _LATELY_SECONDS):
            self._looks[name] = (_background.submit(look), time.monotonic())
        return name in self._seen


def _remove(path: str) -> None:
    with (
        _refusal_as_outage(),
        suppress(FileNotFoundError),
        s3.requesting(f"remove {s3.SCHEME}{path}") as client,
    ):
        client.delete_object(**s3.address(path))


@contextmanager
def _refusal_as_outage() -> Iterator[None]:
    """Report a refused request as an outage.

    Expired credentials are for the operator to fix, and are not the fault of a request or a job.
    """
    try:
        yield
    except s3.RefusedError as error:
        raise s3.StoreAwayError(str(error)) from None
