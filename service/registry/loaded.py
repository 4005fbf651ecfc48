"""One version, verified and loaded for serving."""

import os
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Self

import numpy as np

from embeddings.keys import canonical_id, id_key
from recommender.config.job import JobSpec
from recommender.features.schema import Schema
from recommender.inference.drift import DriftMonitor
from recommender.inference.items import ItemFinder
from recommender.inference.lists.recommend import Recommender
from recommender.inference.live.data import LiveData
from recommender.inference.predict import Predictor
from recommender.inference.query import ItemQuery, UserQuery
from recommender.inference.served import ServedModel
from recommender.log.visitors import PREFIX, as_user, is_visitor
from recommender.storage.cache import Hold
from recommender.store import layout
from recommender.store.drift import DriftReference
from recommender.store.manifest import DamagedError
from recommender.store.version import StoredVersion
from service.home import file_stamp


class _MappedFile:
    """Detects whether a memory-mapped file has been modified since it was opened."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)

    def is_untouched(self) -> bool:
        try:
            now = os.fstat(self._descriptor)
        except OSError:  # deleted on another host of a network file system
            return False
        return now.st_mtime_ns == self._status.st_mtime_ns and now.st_size == self._status.st_size


class LoadedModel:
    """A version in memory. It can detect whether its files have changed since verification."""

    def __init__(
        self,
        folder: Path,
        device: str = "cpu",
        schema: Schema | None = None,
        hold: Hold | None = None,
    ) -> None:
        """Verify and load a version. `schema` overrides its own; `hold` keeps it in the cache."""
        self._hold = hold
        self.folder = folder
        version = StoredVersion(folder)
        self.manifest = version.manifest
        self.name = folder.parent.name
        self.version = int(folder.name)
        self.schema = version.schema = schema or version.schema
        try:
            self._manifest_stamp = file_stamp(folder / layout.MANIFEST)
            paths = [folder / name for name in self.manifest.files if layout.stays_mapped(name)]
            self._mapped = [_MappedFile(path) for path in paths if path.exists()]
            self.manifest.verify(folder)
            self.stored = ServedModel.of(version, device)
        except OSError as error:
            message = f"Version {self.version} of {self.name} cannot be read: {error.strerror}."
            raise DamagedError(message) from error
        self.served = self.stored
        """The model with live data applied, if there is any. `show` replaces it."""
        self.predictor = Predictor(self.served)
        self._recommender = Recommender(self.predictor) if self.served.can_retrieve else None

    def show(self, served: ServedModel) -> None:
        """Serve later requests from `served`. Requests in progress keep their earlier state."""
        predictor = self.predictor.for_live(served)
        if self._recommender:
            self._recommender = Recommender(predictor, self._recommender.memory)
        self.predictor = predictor
        self.served = served

    def forget_filters(self) -> None:
        """Clear what is cached by item position: rereading the log may renumber live items."""
        self.recommender.memory.forget_items()

    def item_finder(self, readable: Collection[str] | None = None) -> ItemFinder:
        recommender = self.recommender
        return ItemFinder(recommender.data, recommender.columns, recommender.memory.texts, readable)

    def user_or_visitor(self, user: object, visitor: object) -> object:
        """Return the id whose history to use: the visitor's if the request has no real user."""
        is_nobody = canonical_id(user) is None or self.schema.is_placeholder(user)
        return (as_user(visitor) or user) if is_nobody else user

    def split_unit(self, user: object, visitor: object) -> tuple[int, str | None]:
        """Return the key and the text by which a traffic split assigns a person to a version.

        They identify the request's visitor, or else the first visitor that the account signed in
        from, or else the user. So signing in does not change a person's version.
        """
        id = as_user(visitor) or (None if self.schema.is_placeholder(user) else canonical_id(user))
        key, data = id_key(id), self.served.data
        first = data.accounts.first_visitor(key) if isinstance(data, LiveData) else None
        if first is None and not (id and is_visitor(id)):
            return key, id
        key = key if first is None else first
        return key, f"{PREFIX}{key}"  # a sign-in stores the visitor's key, not its id

    @property
    def spec(self) -> JobSpec:
        return self.manifest.spec

    def is_intact(self) -> bool:
        """Return whether all memory-mapped files are unchanged.

        Call this before each use: reading a mapped file that has been truncated kills the process.
        """
        return all(map(_MappedFile.is_untouched, self._mapped))

    def is_still_stored(self) -> bool:
        """Return False if the version has been deleted, or replaced by another in its folder."""
        return file_stamp(self.folder / layout.MANIFEST) == self._manifest_stamp

    @property
    def recommender(self) -> Recommender:
        """The version's recommender. Accessing it raises if the model cannot recommend."""
        return self._recommender or Recommender(self.predictor)

    def warmed(self) -> Self:
        """Build what the first requests would otherwise wait for, and start drift monitoring."""
        self.predictor.cost.of_rows(1, 0)
        if self.served.can_score:
            self.predictor.predict([{}])
        catalogue = self.served.data.catalogue
        if catalogue is not None:
            import recommender.models.kernels  # noqa: F401  (compiles the Numba kernels for lists)
        if (
            catalogue is not None
            and self.served.can_retrieve
            and self.served.retriever.uses_history
        ):
            first_item = catalogue.ids(np.zeros(1, np.int64))
            for user in (UserQuery(), UserQuery(history=first_item)):
                self.recommender.recommend(user, ItemQuery())
        if layout.DRIFT in self.manifest.files:
            reference = DriftReference.load(self.folder / layout.DRIFT)
            self.predictor.monitor = DriftMonitor(self.schema, reference)
        return self
