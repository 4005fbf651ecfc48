"""The blend, which is the last component of an `auto` model. `registry.py` lists the others."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embeddings.tensorfile import TensorFile, save_tensors
from recommender.config.section import Section
from recommender.files import replacing
from recommender.log.exposure import Exposure
from recommender.log.half_lives import HalfLives
from recommender.log.links import Links
from recommender.models.blend.candidates import CONTENT, FOLLOWS, TASTE, all_sources
from recommender.models.blend.choices import BlendChoices
from recommender.models.blend.counts import BlendCounts, count_audiences, item_arrays
from recommender.models.blend.ranker import Ranker
from recommender.models.blend.repeats import count_repeats
from recommender.models.blend.serving import BlendRetriever
from recommender.models.blend.tastes import ItemValues
from recommender.models.closed_form import ClosedFormFamily, FitInputs
from recommender.models.protocols import LiveUpdate, ServedComponent
from recommender.models.sources import ItemMatrix
from recommender.store.result import SourceReport
from recommender.store.stored_links import count_links
from recommender.store.upgrade import upgrade_blend
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from recommender.models.blend.live_content import LiveContent

_FILE = "blend.safetensors"
_INDEX = "descriptions.safetensors"
_FEW_LINKS = 25_000  # links kept of each kind, if the ranker does not need them all
_EXPOSURE = [f"exposure/{each.name}" for each in fields(Exposure)]  # zeros are not stored


@dataclass(frozen=True)
class _StoredBlend:
    """The content of the component's file. Changing a signal changes the stored format."""

    counts: BlendCounts
    choices: BlendChoices

    @staticmethod
    def open(folder: Path, data: VersionData) -> _StoredBlend:
        file = TensorFile(folder / _FILE)
        tensors, notes = upgrade_blend(file, file.notes)
        half_lives = HalfLives(**notes["half_lives"])
        zeros = np.broadcast_to(0.0, tensors["counts"].shape[1])
        counts = BlendCounts(
            half_lives,
            item_arrays(tensors["counts"]),
            item_arrays(tensors["audiences"]),
            item_arrays(tensors["repeats"]),
            item_arrays(tensors.get(name, zeros) for name in _EXPOSURE),
            data.item_times.appeared,
            Links.none(half_lives).from_tensors(tensors),
            ItemMatrix.from_tensors(tensors, CONTENT) if notes["has_content"] else None,
            ItemValues.from_tensors(tensors),
            notes["usual_totals"],
        )
        rankers = [Ranker.from_tensors(tensors, name) for name in notes["rankers"]]
        choices = BlendChoices(_reports(notes), *rankers, needs_all_links=notes["all_links"])
        return _StoredBlend(counts, choices)

    def save(self, folder: Path) -> None:
        counts, links, choices = self.counts, self.counts.links, self.choices
        if FOLLOWS not in choices.used:
            links = replace(Links.none(counts.half_lives), segments=links.segments)
        elif not choices.needs_all_links:
            links = links.strongest(_FEW_LINKS)
        rankers = {"ranker": choices.ranker}
        if choices.counting_ranker:
            rankers["counting ranker"] = choices.counting_ranker
        tensors = links.tensors()
        rows = {
            "counts": counts.decayed_counts,
            "audiences": counts.audiences,
            "repeats": counts.repeats,
        }
        for name, arrays in rows.items():
            tensors[name] = np.array([each.whole for each in arrays], np.float32)
        exposure = zip(_EXPOSURE, counts.exposure, strict=True)
        tensors |= {name: each.whole for name, each in exposure if each.whole.any()}
        for name, ranker in rankers.items():
            tensors |= ranker.tensors(name)
        if counts.content:
            tensors |= counts.content.tensors(CONTENT)
        if counts.values and (TASTE in choices.used or choices.counting_ranker):
            tensors |= counts.values.tensors()
        notes = {
            "half_lives": vars(counts.half_lives),
            "usual_totals": counts.usual_totals,
            "has_content": counts.content is not None,
            "sources": [report.model_dump() for report in choices.reports],
            "rankers": list(rankers),
            "all_links": choices.needs_all_links,
        }
        save_tensors(folder / _FILE, tensors, notes)


@dataclass(frozen=True, kw_only=True)
class _ServedBlend(ServedComponent):
    """A served blend, with the state that `follow` needs to update it."""

    stored: _StoredBlend
    counts: BlendCounts
    live_content: LiveContent | None


class BlendFamily(ClosedFormFamily[Section]):
    """Two-stage retrieval: several sources offer candidates, and a learned ranker orders them."""

    name = "blend"
    type_names = ("auto",)
    takes_new_items = True

    def fit(self, inputs: FitInputs, folder: Path) -> None:
        """Count the log, fit the ranker, and save both.

        With `inputs.validated`, reuse that version's ranker. The counts then use its half-lives,
        because the ranker was fitted with those.
        """
        from recommender.models.blend.fit import fit_blend

        log = inputs.log
        kept = _StoredBlend.open(inputs.validated, inputs.data) if inputs.validated else None
        half_lives = kept.counts.half_lives if kept else log.half_lives
        counts = BlendCounts(
            half_lives,
            item_arrays(log.counted(half_lives).rows),
            item_arrays(count_audiences(log, half_lives)),
            item_arrays(count_repeats(log)),
            item_arrays(vars(log.exposure).values()),
            inputs.data.item_times.appeared,
            count_links(inputs.data, log, half_lives),
            inputs.tasks.run("content", partial(_index_content, inputs, folder)),
            inputs.tasks.run(
                "values", partial(ItemValues.count, inputs.data, log.counted(half_lives).rows[0])
            ),
            usual_totals=kept.counts.usual_totals if kept else None,
        )
        if kept:
            needs_all_links = kept.choices.needs_all_links or inputs.export.keep != "auto"
            choices = replace(kept.choices, needs_all_links=needs_all_links)
            return _StoredBlend(counts, choices).save(folder)
        counts = replace(counts, usual_totals=[each.counts.total for each in counts.recent_first])
        _StoredBlend(counts, fit_blend(inputs, counts)).save(folder)

    def source_reports(self, folder: Path) -> list[SourceReport]:
        return _reports(TensorFile(folder / _FILE).notes)

    def load(
        self, folder: Path, data: VersionData, device: str, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        stored = _StoredBlend.open(folder, data)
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
        values = served.counts.values
        values = values and values.with_items(update.data, update.described)
        counts = stored.counts.with_live_events(update, served.counts)
        counts = replace(counts, content=neighbours, values=values)
        return _serve(stored, counts, content, update.data, earlier)


def _reports(notes: dict[str, Any]) -> list[SourceReport]:
    return [SourceReport.model_validate(report) for report in notes["sources"]]


def _index_content(inputs: FitInputs, folder: Path) -> ItemMatrix | None:
    """Return each item's content neighbours, and save the index that finds them for new items."""
    from recommender.models.blend.content import content_features, content_neighbours

    content = None
    if inputs.validated and inputs.has_same_catalogue:
        content = _StoredBlend.open(inputs.validated, inputs.data).counts.content
        if content:
            shutil.copyfile(inputs.validated / _INDEX, folder / _INDEX)
    elif content_features(inputs.data):
        some_users = next(inputs.log.all_events()).items
        content, index = content_neighbours(inputs.data, inputs.log.counts.rows[0], some_users)
        with replacing(folder / _INDEX, inputs.scratch) as unfinished:
            index.save(unfinished)
    return content


def _serve(
    stored: _StoredBlend,
    counts: BlendCounts,
    content: LiveContent | None,
    data: VersionData,
    earlier: Mapping[str, ServedComponent],
) -> _ServedBlend:
    """Build the served blend. Every argument but `stored` may include live events and items."""
    sources = all_sources(data, counts, earlier)
    parts = {name: part.retriever for name, part in earlier.items() if part.retriever}
    is_trained = stored.counts.decayed_counts[0].whole > 0
    is_trained = np.pad(is_trained, (0, counts.item_count - len(is_trained)))
    used, ranker = stored.choices.for_trend(counts.trend, is_trained, earlier)
    models, trusts_network = [*parts.values()], stored.choices.reports[0].used
    retriever = BlendRetriever(sources, used, ranker, counts, models, is_trained, trusts_network)
    if retriever.by_content:
        parts[CONTENT] = retriever.by_content
    # Without timestamps, the catalogue has the same counts, and also counts the held-out rows.
    recent = counts.trend.counts if counts.half_lives.counts else None
    exposure = Exposure(*(each.whole for each in stored.counts.exposure))
    return _ServedBlend(
        retriever=retriever,
        popularity=recent,
        parts=parts,
        half_lives=counts.half_lives,
        exposure=exposure if counts.usual_totals else None,  # format 6 has neither of the two
        stored=stored,
        counts=counts,
        live_content=content,
    )
