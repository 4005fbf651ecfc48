"""What a job says when Ray Train gives up."""

from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2.api.exceptions import ControllerError, WorkerGroupError

from training.executors.on_ray.launch import describe_failure

CUDA_ERROR = """Traceback (most recent call last):
  File "trainer.py", line 9, in step
torch.AcceleratorError: CUDA error: an illegal memory access was encountered
CUDA kernel errors might be asynchronously reported at some other API call.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""


def test_a_workers_failure_is_told_by_its_cause():
    peer = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"
    error = WorkerGroupError("", {0: Exception(peer), 1: Exception(CUDA_ERROR)})
    assert describe_failure(error).endswith("CUDA error: an illegal memory access was encountered")


def test_only_a_lack_of_room_is_called_that():
    assert "no room" in describe_failure(ControllerError(WorkerGroupStartupTimeoutError(2)))
    other = describe_failure(ControllerError(PermissionError("cannot write /data/home")))
    assert other.endswith("cannot write /data/home") and "no room" not in other
