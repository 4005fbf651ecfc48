"""Where a home keeps a job's files, and where its jobs find their data."""

import time
import uuid
from pathlib import Path

from recommender.storage import s3
from recommender.storage.bucket import BucketStorage
from service.home import Home
from training.job_folder import JobFolder
from training.read.paths import DataRoot

_BATCH_SECONDS = 2 * 86400


def job_folder(home: Home, id: str) -> JobFolder:
    return JobFolder(home.local / "jobs" / id, home.storage.under(f"jobs/{id}"))


def batch_folder(home: Home) -> JobFolder:
    """Return a new folder for a command's cluster tasks. Its name starts with the Unix time."""
    name = f"{int(time.time())}-{uuid.uuid4().hex}"
    return JobFolder(home.local / "jobs" / name, home.storage.under(f"batches/{name}"))


def remove_old_batches(home: Home) -> None:
    """Delete the `batch_folder`s older than two days, which killed commands left in the bucket."""
    for entry in s3.listing(f"{home.bucket}/batches", recursive=False):
        began = entry["Path"].rpartition("/")[2].partition("-")[0]
        if began.isdecimal() and time.time() - int(began) > _BATCH_SECONDS:
            BucketStorage(entry["Path"]).clear()


def home_of(job_path: Path) -> Home:
    """Return the home that contains a job's folder, for a process that is given only that path."""
    return Home.at(job_path.parents[2 if Home.at().bucket else 1])


def server_root(home: Home, folder: Path, allowed_urls: tuple[str, ...] = ()) -> DataRoot:
    """Return a server's data root. If the home is in a bucket, so is the data root."""
    return DataRoot(folder, True, home.path, allowed_urls, home.bucket and f"{home.bucket}/data/")
