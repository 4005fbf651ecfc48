"""One version, checked and ready to answer."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from recommender.bundle import Bundle
from recommender.manifest import DamagedError, Manifest
from recommender.predictor import Predictor
from recommender.recommend import Recommender, Visitor
from recommender.schema import Schema
from recommender.selection import Wishes


class Loaded:
    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)
        self.name, self.version = folder.parent.name, int(folder.name)
        try:
            self.manifest.verify(folder)
            self.predictor = Predictor(Bundle.open(folder, self.manifest.model, device))
        except OSError as error:
            message = f"Version {self.version} of {self.name} cannot be read: {error.strerror}."
            raise DamagedError(message) from error

    @cached_property
    def recommender(self) -> Recommender:
        return Recommender(self.predictor)

    def with_schema(self, schema: Schema) -> Predictor:
        return Predictor(replace(self.predictor.bundle, schema=schema))

    def warmed(self) -> Self:
        """Pay now for what the first requests would build."""
        self.predictor.predict([{}])
        bundle = self.predictor.bundle
        if bundle.vectors is not None and bundle.catalogue is not None:
            first = bundle.catalogue.ids(np.zeros(1, np.int64))
            for visitor in (Visitor(), Visitor(history=first)):
                self.recommender.recommend(visitor, Wishes())
        return self
