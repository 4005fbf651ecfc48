"""Where a home keeps a job's files, and where its jobs find their data."""

from pathlib import Path

from service.home import Home
from training.job_folder import JobFolder
from training.read.paths import DataRoot


def job_folder(home: Home, id: str) -> JobFolder:
    return JobFolder(home.local / "jobs" / id, home.storage.under(f"jobs/{id}"))


def home_of(job_path: Path) -> Home:
    """Undo `job_folder`, for a process that is given only that path."""
    return Home.at(job_path.parents[2 if Home.at().bucket else 1])


def server_root(home: Home, folder: Path, allowed_urls: tuple[str, ...] = ()) -> DataRoot:
    """Return a server's data root. In a home that is in a bucket, it is there too."""
    return DataRoot(folder, True, home.path, allowed_urls, home.bucket and f"{home.bucket}/data/")
