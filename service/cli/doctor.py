"""`shardrec doctor`."""

import os
import subprocess
import sys
from importlib import metadata

from embeddings.gpus import usable_gpus
from embeddings.install import fbgemm_build, fbgemm_problem
from service.home import home_folder

_PINNED = {"torch": "2.13.", "torchrec": "1.8.", "ray": "2.61."}
_TRIAL = """
import torch, torchrec, faiss, ray
from embeddings.ops import fbgemm
assert fbgemm.asynchronous_complete_cumsum(torch.tensor([1, 2])).tolist() == [0, 1, 3]
"""


def examine() -> bool:
    """Prints a line a check. True when all is well."""
    problems: list[str] = []

    def report(problem: str | None, well: str) -> None:
        print(f"FAIL  {problem}" if problem else f"ok    {well}")
        problems.extend(filter(None, [problem]))

    for name, wanted in _PINNED.items():
        found = next((d.version for d in metadata.distributions(name=name)), "no version")
        repair = f"{sys.executable} -m pip install --no-deps '{name}=={wanted}*'"
        problem = f"{name} {wanted}x is needed, and {found} is installed. Repair it with: {repair}"
        report(None if found.startswith(wanted) else problem, f"{name} {found}")
    build = fbgemm_build() or ("", "")
    report(fbgemm_problem(), f"FBGEMM {build[0]}, {build[1]} build")
    if not problems:
        # In a process of its own, because a broken build may crash the one that loads it.
        trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], capture_output=True, text=True)
        reason = (trial.stderr.strip().splitlines() or [f"exit status {trial.returncode}"])[-1]
        report(
            f"The libraries do not load: {reason}" if trial.returncode else None, "the kernels run"
        )
        gpus = usable_gpus()
        if gpus.problem:
            print(f"NOTE  training will be on CPU: {gpus.problem}")
        else:
            report(
                None,
                f"{gpus.count} GPUs" if gpus.count else "training will be on CPU: there is no GPU",
            )
    home = home_folder()
    writable = os.access(next(p for p in (home, *home.parents) if p.exists()), os.W_OK)
    report(
        None if writable else f"{home} cannot be written. Set SHARDREC_HOME.",
        f"state is kept in {home}",
    )
    return not problems
