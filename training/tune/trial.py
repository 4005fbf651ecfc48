"""Trains one trial, an epoch at a time, from its last checkpoint if it has one."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from recommender.errors import ShardrecError
from recommender.models.neural.objective import Answers
from training.evaluate.metrics import evaluate_validation, overall
from training.executors.in_process import trainer_here
from training.job_folder import JobFolder
from training.stages.fit_network import plan_run
from training.tune.space import with_settings
from training.tune.study import Study, TrialRecord


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials by number. It is pickled and sent to the worker processes."""

    study: Study
    spec: JobSpec
    hardware: Hardware
    """The hardware of one trial, which has one worker."""

    def __call__(self, number: int) -> Iterator[float]:
        """Run a trial and yield its quality per epoch, including epochs before an interruption."""
        with _lock(self.study.trial_folder(number)):
            record = self.study.record(number)
            yield from list(record.qualities)
            if record.state != "running":
                return
            try:
                yield from self._train(record)
                record.state = "finished"
            except ShardrecError as error:  # it diverged, or does not fit
                record.state = "failed"
                record.error = str(error)
            self.study.write(record)

    def _train(self, record: TrialRecord) -> Iterator[float]:
        spec = with_settings(self.spec, record.settings)
        self.study.link_prepared(record.number, spec)
        folder = self.study.trial_folder(record.number)
        trainer = trainer_here(plan_run(spec, folder, "ray", self.hardware), threads=1)
        schema = trainer.worker.family.schema

        def note_epoch(answers: Answers) -> None:
            """Record an epoch before its checkpoint, so an interruption cannot lose the result."""
            state = trainer.state
            del record.qualities[state.epoch - 1 :]
            if state.best_epoch != state.epoch:
                record.qualities.append(record.qualities[-1])
            else:
                targets = schema.calibrated(state.calibrations).targets
                evaluation = evaluate_validation(targets, answers)
                judged = overall(targets, evaluation) if evaluation else None
                if evaluation is None or judged is None or judged.quality is None:
                    raise ShardrecError("The validation rows are too few to give a metric.")
                self.study.write_influence(record.number, judged.influence)
                record.qualities.append(judged.quality)
                record.metric = evaluation.main
            self.study.write(record)

        while not trainer.state.finished:
            trainer.fit_epoch(note_epoch)
            yield record.qualities[-1]


def _lock(folder: JobFolder) -> IO[str]:
    """Wait for the trial's lock and return it. A killed run may hold it for some seconds."""
    while (lock := folder.take_lock()) is None:
        time.sleep(0.2)
    return lock
