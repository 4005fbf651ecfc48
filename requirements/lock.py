"""Rewrites the pinned lists from pyproject.toml. Pins that still fit are kept."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
# The CPU list leaves these to torch: its CPU build needs none of them.
GPU_LIBRARIES = re.compile(r"(nvidia-|cuda-|triton)")


def pins(name: str, wanted: list[str], drop: set[str]) -> list[str]:
    path = HERE / f"{name}.txt"
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--no-header"]
    command += ["--no-annotate", "--python-version=3.11", f"--output-file={path}"]
    subprocess.run(command, input="\n".join(wanted), text=True, check=True)
    lines = [line for line in path.read_text().split() if not drop & {line, line.split("==")[0]}]
    lines = [line for line in lines if name == "cuda" or not GPU_LIBRARIES.match(line)]
    path.write_text("".join(f"{line}\n" for line in lines))
    return lines


if __name__ == "__main__":
    project = tomllib.loads((HERE.parent / "pyproject.toml").read_text())
    groups = project["dependency-groups"]
    cpu = pins("cpu", project["project"]["dependencies"], {"fbgemm-gpu"})
    pins("cuda", [line.replace("fbgemm-gpu-cpu", "fbgemm-gpu") for line in cpu], set())
    pins("text", [*cpu, *project["project"]["optional-dependencies"]["text"]], {*cpu, "fbgemm-gpu"})
    pins("dev", [*cpu, *groups["dev"]], {*cpu, "fbgemm-gpu"})
