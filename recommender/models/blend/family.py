"""The blend, which is the last component of an `auto` model. `registry.py` lists the others."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from embeddings.tensorfile import TensorFile, save_tensors
from recommender.config.section import Section
from recommender.files import replacing
from recommender.models.blend.candidates import CONTENT, BlendCounts, all_sources, count_audiences
from recommender.models.blend.live import counts_now
from recommender.models.blend.ranker import Ranker
from recommender.models.blend.segments import SegmentItems, SegmentShares
from recommender.models.blend.serving import BlendRetriever
from recommender.models.closed_form import ClosedFormFamily, FitInputs
from recommender.models.protocols import LiveUpdate, ServedComponent
from recommender.models.sources import ItemMatrix
from recommender.store.result import SourceReport
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from recommender.models.blend.live_content import LiveContent

_FILE = "blend.safetensors"
_INDEX = "descriptions.safetensors"


@dataclass(frozen=True)
class _StoredBlend:
    """The content of the component's file.

    The ranker's columns are the used sources' signals. To change a signal is to change the format.
    """

    counts: BlendCounts
    ranker: Ranker
    reports: list[SourceReport]
    segments: SegmentShares | None

    @staticmethod
    def open(folder: Path) -> _StoredBlend:
        file = TensorFile(folder / _FILE)
        content = ItemMatrix.from_tensors(file, CONTENT) if file.notes["has_content"] else None
        counts = BlendCounts(file.notes["half_lives"], file["counts"], file["audiences"], content)
        reports = [SourceReport.model_validate(report) for report in file.notes["sources"]]
        return _StoredBlend(
            counts, Ranker.from_tensors(file), reports, SegmentShares.from_tensors(file)
        )

    def save(self, folder: Path) -> None:
        tensors = {"counts": self.counts.decayed_counts, "audiences": self.counts.audiences}
        tensors |= self.ranker.tensors()
        if self.counts.content:
            tensors |= self.counts.content.tensors(CONTENT)
        if self.segments:
            tensors |= self.segments.tensors()
        notes = {
            "half_lives": self.counts.half_lives,
            "has_content": self.counts.content is not None,
            "sources": [report.model_dump() for report in self.reports],
        }
        save_tensors(folder / _FILE, tensors, notes)


@dataclass(frozen=True, kw_only=True)
class _ServedBlend(ServedComponent):
    """With what `follow` starts from."""

    stored: _StoredBlend
    live_content: LiveContent | None


class BlendFamily(ClosedFormFamily[Section]):
    """Two-stage retrieval: several sources offer candidates, and a learned ranker orders them."""

    name = "blend"
    type_names = ("auto",)
    takes_new_items = True

    def fit(self, inputs: FitInputs, folder: Path) -> None:
        """Where choices are kept, it counts again and keeps the ranker."""
        from recommender.models.blend.fit import fit_blend

        decayed = inputs.log.counts
        audiences, segments, content = inputs.tasks.run(
            "blend counts", partial(_count, inputs, folder)
        )
        counts = BlendCounts(inputs.log.half_lives, decayed.rows, audiences, content)
        if inputs.validated:
            validated = _StoredBlend.open(inputs.validated)
            ranker, reports = validated.ranker, validated.reports
        else:
            ranker, reports = fit_blend(inputs, counts)
        _StoredBlend(counts, ranker, reports, segments).save(folder)

    def source_reports(self, folder: Path) -> list[SourceReport]:
        return _StoredBlend.open(folder).reports

    def load(
        self, folder: Path, data: VersionData, device: str, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        stored = _StoredBlend.open(folder)
        content = None
        if stored.counts.content:
            from recommender.models.blend.content import ContentIndex
            from recommender.models.blend.live_content import LiveContent

            index = ContentIndex.open(folder / _INDEX, data.schema, stored.counts.item_count)
            content = LiveContent(index, stored.counts.content)
        return _serve(stored, stored.counts, content, data, earlier)

    def follow(
        self, served: ServedComponent, update: LiveUpdate, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        assert isinstance(served, _ServedBlend)
        stored = served.stored
        content = served.live_content
        if content:
            content = content.with_items(update.data, update.described)
            neighbours: ItemMatrix | None = content.neighbours
        else:
            unlinked = stored.counts.content
            neighbours = unlinked and unlinked.with_rows(update.counts.item_count)
        counts = counts_now(stored.counts, update, neighbours)
        return _serve(stored, counts, content, update.data, earlier)


def _count(
    inputs: FitInputs, folder: Path
) -> tuple[np.ndarray, SegmentShares | None, ItemMatrix | None]:
    """Return the audiences, the segments and the neighbours by content, and save their index."""
    from recommender.models.blend.content import content_features, content_neighbours

    content = None
    if inputs.validated and inputs.has_same_catalogue:
        content = _StoredBlend.open(inputs.validated).counts.content
        if content:
            shutil.copyfile(inputs.validated / _INDEX, folder / _INDEX)
    elif content_features(inputs.data):
        some_users = next(inputs.log.all_events()).items
        content, index = content_neighbours(inputs.data, inputs.log.counts.rows[0], some_users)
        with replacing(folder / _INDEX, inputs.scratch) as unfinished:
            index.save(unfinished)
    return count_audiences(inputs.log), SegmentShares.count(inputs.data, inputs.log), content


def _serve(
    stored: _StoredBlend,
    counts: BlendCounts,
    content: LiveContent | None,
    data: VersionData,
    earlier: Mapping[str, ServedComponent],
) -> _ServedBlend:
    """All but `stored` may have live events and items."""
    item_count = counts.item_count
    sources = all_sources(data, counts, earlier)
    used = [report.name for report in stored.reports if report.used]
    parts = {name: part.retriever for name, part in earlier.items() if part.retriever}
    segments = SegmentItems(data.schema, stored.segments, item_count) if stored.segments else None
    is_trained = stored.counts.decayed_counts[0] > 0
    is_trained = np.pad(is_trained, (0, item_count - len(is_trained)))
    retriever = BlendRetriever(
        sources, used, stored.ranker, counts, [*parts.values()], segments, is_trained
    )
    if retriever.by_content:
        parts[CONTENT] = retriever.by_content
    # Without a clock, the catalogue's counts are the same and include the held-out rows.
    recent = counts.recent_first[0] if counts.half_lives else None
    return _ServedBlend(
        retriever=retriever,
        popularity=recent,
        parts=parts,
        half_lives=counts.half_lives,
        stored=stored,
        live_content=content,
    )
