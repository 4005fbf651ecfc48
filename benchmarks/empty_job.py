"""An empty Ray Train job on two workers. Prints the time at which its first step could begin."""

import os
import sys
import tempfile
import time
from pathlib import Path

from training.executors.on_ray.embedded import embedded_environment
from training.executors.on_ray.executor import RAY_SETTINGS

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.environ.update(RAY_SETTINGS | embedded_environment(Path(scratch) / "home"))
        import ray
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        ray.init("local", include_dashboard=False, object_store_memory=256 << 20, _temp_dir=scratch)
        note = Path(sys.argv[1])
        TorchTrainer(
            lambda: note.write_text(str(time.monotonic())) and None,
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=scratch),
        ).fit()
        ray.shutdown()
