"""Tells whether the installed FBGEMM can run here, without the seconds that importing it takes."""

import ctypes
import importlib.util
import json
import shlex
import shutil
import sys
from pathlib import Path

# Each FBGEMM release fits one torch release, and 1.9 looks rows up ten times slower on CPU.
FBGEMM_VERSION = "1.8.0"


def nvidia_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def fbgemm_build() -> tuple[str, str] | None:
    """The version and variant (cpu, cuda) whose files are on disk.

    Both builds install the same files, so package metadata cannot say which one is on top.
    """
    spec = importlib.util.find_spec("fbgemm_gpu")
    if spec is None or spec.origin is None:
        return None
    stamp = Path(spec.origin).parent / "docs" / "target.default.json.py"
    fields = json.loads(stamp.read_text()) if stamp.exists() else {}
    version = fields.get("version", "unknown").split("+")[0]
    return version, fields.get("variant", "unknown")


def fbgemm_problem() -> str | None:
    """One line that says what is wrong and ends in the command that repairs it."""
    build = fbgemm_build()
    if build is None:
        return _with_repair("FBGEMM is not installed", "fbgemm-gpu-cpu")
    version, variant = build
    if variant != "cpu" and nvidia_driver() is None:
        reason = "The CUDA build of FBGEMM is installed, but this machine has no NVIDIA driver"
        return _with_repair(reason, "fbgemm-gpu-cpu")
    if version != FBGEMM_VERSION:
        reason = f"FBGEMM {version} is installed, but shardrec needs {FBGEMM_VERSION}"
        return _with_repair(reason, "fbgemm-gpu" if variant == "cuda" else "fbgemm-gpu-cpu")
    return None


def _with_repair(reason: str, package: str) -> str:
    python = shlex.quote(sys.executable)
    installer = f"{python} -m pip install"
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        installer = f"uv pip install --python {python}"
    repair = f"{installer} --force-reinstall --no-deps {package}=={FBGEMM_VERSION}"
    return f"{reason}. Repair it with: {repair}"
