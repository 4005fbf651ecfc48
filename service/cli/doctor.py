"""`shardrec doctor`."""

import importlib
import os
import shlex
import subprocess
import sys
from importlib import metadata

from embeddings.gpus import usable_gpus
from embeddings.install import fbgemm_build, fbgemm_problem, fbgemm_repair
from recommender.errors import counted
from service.home import Home

_PINNED = {"torch": "2.13.", "torchrec": "1.8.", "ray": "2.61."}
_TRIAL = """
import torch, torchrec, faiss, ray
from embeddings.ops import fbgemm
assert fbgemm.asynchronous_complete_cumsum(torch.tensor([1, 2])).tolist() == [0, 1, 3]
"""


def run_checks() -> bool:
    """Print one line per check, and return whether all checks passed."""
    passed = [_check_package(name, wanted) for name, wanted in _PINNED.items()]
    passed.append(_check_fbgemm())
    if all(passed):
        passed.append(_check_kernels())
        _report_gpus()
    passed.append(_check_home())
    return all(passed)


def repair_fbgemm() -> None:
    """Run the FBGEMM repair command, if one is needed. `run_checks` then tests the result."""
    repair = fbgemm_repair()
    if repair:
        print(f"{repair.reason}. Running: {shlex.join(repair.command)}", flush=True)
        subprocess.run(repair.command, stdout=sys.stderr)
        importlib.invalidate_caches()


def _ok(message: str) -> bool:
    print(f"ok    {message}")
    return True


def _fail(message: str) -> bool:
    print(f"FAIL  {message}")
    return False


def _check_package(name: str, wanted: str) -> bool:
    try:
        installed = metadata.version(name)
    except metadata.PackageNotFoundError:
        installed = "no version"
    if installed.startswith(wanted):
        return _ok(f"{name} {installed}")
    repair = f"{sys.executable} -m pip install --no-deps '{name}=={wanted}*'"
    return _fail(
        f"{name} {wanted}x is needed, and {installed} is installed. Repair it with: {repair}"
    )


def _check_fbgemm() -> bool:
    problem = fbgemm_problem()
    if problem:
        return _fail(problem)
    version, variant = fbgemm_build() or ("", "")
    return _ok(f"FBGEMM {version}, {variant} build")


def _check_kernels() -> bool:
    """Run an FBGEMM kernel in a subprocess, because a broken build may crash its process."""
    trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], capture_output=True, text=True)
    if not trial.returncode:
        return _ok("the kernels run")
    error_lines = trial.stderr.strip().splitlines()
    reason = error_lines[-1] if error_lines else f"exit status {trial.returncode}"
    return _fail(f"The libraries do not load: {reason}")


def _report_gpus() -> None:
    gpus = usable_gpus()
    if gpus.problem:
        print(f"NOTE  training will be on CPU: {gpus.problem}")
    elif gpus.count:
        _ok(counted(gpus.count, "GPU"))
    else:
        _ok("training will be on CPU: there is no GPU")


def _check_home() -> bool:
    home = Home.at().path
    nearest_existing = next(folder for folder in (home, *home.parents) if folder.exists())
    if os.access(nearest_existing, os.W_OK):
        return _ok(f"state is kept in {home}")
    return _fail(f"{home} cannot be written. Set SHARDREC_HOME.")
