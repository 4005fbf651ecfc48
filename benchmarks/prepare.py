"""Prepares a job's data as a job does, and trains nothing: `python -m benchmarks.prepare JOB`."""

import sys
import tempfile
from pathlib import Path

from recommender.config.loader import read_job
from training.executors.choose import executor_for
from training.job_folder import JobFolder
from training.pipeline import TrainingJob, prepare_once
from training.read.paths import DataRoot

path = Path(sys.argv[1])
spec = read_job(path)
with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
    folder = JobFolder(Path(scratch))
    with executor_for(spec, folder, in_cluster=False) as executor:
        prepare_once(TrainingJob(spec, folder, DataRoot(path.parent)), executor)
