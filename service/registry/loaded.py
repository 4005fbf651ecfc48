"""One version, checked and ready to answer."""

import os
import weakref
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from recommender.features.schema import Schema
from recommender.inference.predict import Predictor
from recommender.inference.recommend import Recommender, UserQuery
from recommender.inference.selection import ItemQuery
from recommender.inference.version import Bundle
from recommender.store import layout
from recommender.store.manifest import MANIFEST, DamagedError, Manifest
from service.home import file_stamp

_MAPPED = (layout.TABLES, layout.VECTORS, layout.HISTORIES)


class _MappedFile:
    """Tells whether a file that is mapped into memory has been written to since."""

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
    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)
        self.name, self.version = folder.parent.name, int(folder.name)
        try:
            self._manifest_stamp = file_stamp(folder / MANIFEST)
            self._mapped = [_MappedFile(folder / n) for n in _MAPPED if (folder / n).exists()]
            self.manifest.verify(folder)
            self.predictor = Predictor(Bundle.open(folder, self.manifest.model, device))
        except OSError as error:
            message = f"Version {self.version} of {self.name} cannot be read: {error.strerror}."
            raise DamagedError(message) from error

    def is_intact(self) -> bool:
        """Ask before each use. Reading a mapped file that has been cut short kills the process."""
        return all(map(_MappedFile.is_untouched, self._mapped))

    def is_still_stored(self) -> bool:
        """False once the version has been deleted, or another has been put in its folder."""
        return file_stamp(self.folder / MANIFEST) == self._manifest_stamp

    @cached_property
    def recommender(self) -> Recommender:
        return Recommender(self.predictor)

    def with_schema(self, schema: Schema) -> Predictor:
        return Predictor(replace(self.predictor.bundle, schema=schema))

    def warmed(self) -> Self:
        """Pay now for what the first requests would build."""
        self.predictor.predict([{}])
        self.predictor.cost.of_rows(1, 0)
        bundle = self.predictor.bundle
        if bundle.vectors is not None and bundle.catalogue is not None:
            first = bundle.catalogue.ids(np.zeros(1, np.int64))
            for visitor in (UserQuery(), UserQuery(history=first)):
                self.recommender.recommend(visitor, ItemQuery())
        return self
