"""Opens a home's job database, and imports data that an earlier setup left in its folder."""

from contextlib import closing

import sqlalchemy as sa

from recommender.errors import InputError
from service.database.connections import Database
from service.database.moving import move_from_sqlite
from service.database.tables import JOBS, buckets, jobs, schedules
from service.home import STORAGE_VARIABLE, Home

_BUCKET_MARK = "shardrec-home"


def open_jobs(home: Home) -> Database:
    """Return the job database, ready for use.

    Raise InputError if the settings do not match where the home's files are stored.
    """
    home.require_url_if_marked()
    database = Database(home, JOBS, "rwc")
    database.make_current()
    with database.reading() as connection:
        bucket = connection.scalar(sa.select(buckets))
        has_jobs = connection.scalar(sa.select(jobs.c.id).limit(1)) is not None
    if home.bucket and bucket is None:
        if (
            has_jobs
            or any(home.path.glob("models/[!.]*/[0-9]*"))
            or any(home.path.glob("*.sqlite"))
        ):
            message = "is set, but this home is still in its folder. Run `shardrec migrate`."
            raise InputError(message, STORAGE_VARIABLE)
        mark_as_in_bucket(home)
    elif home.bucket and bucket != home.bucket and home.storage.read(_BUCKET_MARK) is None:
        message = f"holds no home. This database's files were put in s3://{bucket}."
        raise InputError(message, STORAGE_VARIABLE)
    if not home.bucket:
        require_folder_home(database)
        with database.lock("opening"):
            if home.database_url:
                move_from_sqlite(home, database)
            _import_schedules(home, database)
    return database


def require_folder_home(database: Database) -> None:
    """Raise InputError if the database says that this home's files are in a bucket.

    Otherwise a process without the storage URL would silently keep using the folder's old models.
    """
    if database.is_current():
        with database.reading() as connection:
            bucket = connection.scalar(sa.select(buckets))
        if bucket:
            message = f"is not set, but this home's files are in s3://{bucket}."
            raise InputError(message, STORAGE_VARIABLE)


def mark_as_in_bucket(home: Home) -> None:
    """Record in both the bucket and the database that the home is in this bucket.

    The marker object is copied with the files, so a copy of the bucket is also accepted as the
    home.
    """
    home.storage.write(_BUCKET_MARK, b"")
    with closing(Database(home, JOBS, "rwc")) as database, database.writing() as connection:
        database.insert_new(connection, buckets, [{"bucket": home.bucket}])


def _import_schedules(home: Home, database: Database) -> None:
    """Move schedules into the database from the JSON files of format 6 and earlier."""
    for file in home.path.glob("schedules/*.json"):
        row = {"model": file.stem, "schedule": file.read_text(errors="replace")}
        with database.writing() as connection:
            database.insert_new(connection, schedules, [row])
        file.unlink()
