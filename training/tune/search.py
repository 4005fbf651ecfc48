"""Generates the trials of a study, and picks the best."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recommender.config.job import JobSpec
from recommender.errors import ShardrecError
from recommender.store.comparison import PairedTest
from training.tune.space import given_settings, varied, with_settings
from training.tune.study import Study, TrialRecord


@dataclass(frozen=True)
class Gain:
    """The gain in quality of one trial over another, on the same validation rows."""

    value: float
    standard_error: float
    verdict: str


class Search:
    """Generates trials: the defaults, the job as written, then variations of the best so far."""

    def __init__(self, study: Study, spec: JobSpec, show: Callable[[TrialRecord], None]) -> None:
        self._study = study
        self._spec = spec
        self._show = show
        self._ended_before = {each.number for each in study.records() if each.state != "running"}

    def begin(self, number: int) -> bool:
        """Choose the trial's settings if it has none. Return whether it may be stopped early."""
        records = self._study.records()
        record = next((each for each in records if each.number == number), None)
        if record is None:
            record = self._new_trial(number, records)
            self._study.write(record)
        return record.origin == "search"

    def note_epoch(self, number: int) -> None:
        if number not in self._ended_before:
            self._show(self._study.record(number).model_copy(update={"state": "running"}))

    def end(self, number: int, has_crashed: bool) -> None:
        record = self._study.record(number)
        if record.state == "running":
            record.state = "failed" if has_crashed else "stopped"
            record.error = "Its process ended, perhaps for lack of memory." if has_crashed else None
            self._study.write(record)
        self._show(record)

    def _new_trial(self, number: int, records: list[TrialRecord]) -> TrialRecord:
        given = given_settings(self._spec)
        if number == 1:
            return TrialRecord(number=number, origin="defaults", settings={})
        if number == 2 and given:
            return TrialRecord(number=number, origin="job", settings=given)
        finished = _finished(records)
        settings = _best(finished).settings if records[0] in finished else {}
        now = self._study.folder.prepared.hyperparameters(with_settings(self._spec, settings))
        random = np.random.default_rng([self._spec.train.seed, number])
        return TrialRecord(
            number=number, origin="search", settings=varied(self._spec, settings, now, random)
        )


def choose(study: Study) -> TrialRecord:
    """Return the best trial if it significantly beats both the defaults and the job as written.

    Otherwise return the better of those two. The best of many trials is usually ahead by luck, and
    that lead would not hold on new data.
    """
    records = study.records()
    finished = _finished(records)
    if not finished:
        raise ShardrecError(f"No trial finished. {records[0].error}")
    best = _best(finished)
    references = [each for each in finished if each.origin != "search"]
    if not references:
        return best
    lead = gain(study, best, _best(references))
    return best if lead.verdict == "better" else _best(references)


def gain(study: Study, trial: TrialRecord, over: TrialRecord) -> Gain:
    influences = study.influence(trial.number) - study.influence(over.number)
    lead = trial.qualities[-1] - over.qualities[-1]
    test = PairedTest.of(f"trial {over.number}", lead, influences, len(influences))
    return Gain(test.gain, test.standard_error, test.verdict)


def _finished(records: list[TrialRecord]) -> list[TrialRecord]:
    return [each for each in records if each.state == "finished"]


def _best(finished: list[TrialRecord]) -> TrialRecord:
    return max(finished, key=lambda each: each.qualities[-1])
