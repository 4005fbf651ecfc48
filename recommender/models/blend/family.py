"""The blend, which is the last component of an `auto` model. `registry.py` lists the others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from embeddings.tensorfile import TensorFile, save_tensors
from recommender.config.section import Section
from recommender.models.blend.candidates import CONTENT, BlendCounts, all_sources, count_audiences
from recommender.models.blend.ranker import Ranker
from recommender.models.blend.segments import SegmentItems, SegmentShares
from recommender.models.blend.serving import BlendRetriever
from recommender.models.closed_form import ClosedFormFamily, FitInputs
from recommender.models.protocols import ServedComponent
from recommender.models.sources import ItemMatrix
from recommender.store.result import SourceReport
from recommender.store.version_data import VersionData

_FILE = "blend.safetensors"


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


class BlendFamily(ClosedFormFamily[Section]):
    """Two-stage retrieval: several sources offer candidates, and a learned ranker orders them."""

    name = "blend"
    type_names = ("auto",)

    def fit(self, inputs: FitInputs, folder: Path) -> None:
        """A refit counts again, with the validation rows, and keeps the rest."""
        from recommender.models.blend.content import content_features, content_neighbours
        from recommender.models.blend.fit import fit_blend

        half_lives = inputs.interactions.half_lives
        decayed_counts = inputs.interactions.decayed_counts()
        audiences = count_audiences(inputs.interactions)
        segments = SegmentShares.count(inputs.data, inputs.interactions)
        if inputs.validated:
            validated = _StoredBlend.open(inputs.validated)
            counts = BlendCounts(half_lives, decayed_counts, audiences, validated.counts.content)
            _StoredBlend(counts, validated.ranker, validated.reports, segments).save(folder)
            return
        data = inputs.data
        content = None
        if content_features(data):
            some_users = next(inputs.interactions.blocks())
            content = content_neighbours(data, decayed_counts[0], some_users)
        counts = BlendCounts(half_lives, decayed_counts, audiences, content)
        sources = all_sources(data, counts, inputs.earlier)
        ranker, reports = fit_blend(sources, inputs.validation, data.schema.events.counts_repeats)
        _StoredBlend(counts, ranker, reports, segments).save(folder)

    def source_reports(self, folder: Path) -> list[SourceReport]:
        return _StoredBlend.open(folder).reports

    def load(
        self, folder: Path, data: VersionData, device: str, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        stored = _StoredBlend.open(folder)
        sources = all_sources(data, stored.counts, earlier)
        used = [report.name for report in stored.reports if report.used]
        parts = {name: part.retriever for name, part in earlier.items() if part.retriever}
        segments = None
        if stored.segments:
            item_count = stored.counts.decayed_counts.shape[1]
            segments = SegmentItems(data.schema, stored.segments, item_count)
        retriever = BlendRetriever(
            sources, used, stored.ranker, stored.counts, [*parts.values()], segments
        )
        if retriever.by_content:
            parts[CONTENT] = retriever.by_content
        # Without a clock, the catalogue's counts are the same and include the held-out rows.
        recent = stored.counts.recent_first[0] if stored.counts.half_lives else None
        return ServedComponent(retriever=retriever, popularity=recent, parts=parts)
