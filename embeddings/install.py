"""Checks whether the installed FBGEMM can run here, without importing it, which takes seconds."""

import ctypes
import importlib.util
import json
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

# Each FBGEMM release fits one torch release, and 1.9 looks rows up ten times slower on CPU.
FBGEMM_VERSION = "1.8.0"


def nvidia_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def fbgemm_build() -> tuple[str, str] | None:
    """Return the version and variant (cpu or cuda) of the FBGEMM files on disk, or None.

    Both builds install the same files, so package metadata cannot say which was installed last.
    """
    spec = importlib.util.find_spec("fbgemm_gpu")
    if spec is None or spec.origin is None:
        return None
    stamp = Path(spec.origin).parent / "docs" / "target.default.json.py"
    fields = json.loads(stamp.read_text()) if stamp.exists() else {}
    version = fields.get("version", "unknown").split("+")[0]
    return version, fields.get("variant", "unknown")


@dataclass(frozen=True)
class Repair:
    """A problem with the FBGEMM installation, and the package that fixes it."""

    reason: str
    package: str

    @property
    def command(self) -> list[str]:
        installer = [sys.executable, "-m", "pip", "install"]
        if importlib.util.find_spec("pip") is None and shutil.which("uv"):
            installer = ["uv", "pip", "install", "--python", sys.executable]
        return [*installer, "--force-reinstall", "--no-deps", f"{self.package}=={FBGEMM_VERSION}"]


def fbgemm_repair() -> Repair | None:
    build = fbgemm_build()
    if build is None:
        return Repair("FBGEMM is not installed", "fbgemm-gpu-cpu")
    version, variant = build
    if variant != "cpu" and nvidia_driver() is None:
        reason = "The CUDA build of FBGEMM is installed, but this machine has no NVIDIA driver"
        return Repair(reason, "fbgemm-gpu-cpu")
    if version != FBGEMM_VERSION:
        reason = f"FBGEMM {version} is installed, but shardrec needs {FBGEMM_VERSION}"
        return Repair(reason, "fbgemm-gpu" if variant == "cuda" else "fbgemm-gpu-cpu")
    return None


def fbgemm_problem() -> str | None:
    """Return one line that describes the problem and ends in the command that fixes it, or None."""
    repair = fbgemm_repair()
    if repair is None:
        return None
    command = shlex.join(repair.command)
    return f"{repair.reason} (`shardrec doctor --fix` fixes that). Repair it with: {command}"
