"""Installs a pinned list into the Python that runs this: `install.py cpu`, or `cuda`.

With `--check` it only refuses a Python for which FBGEMM has no wheel. It needs nothing installed,
and must get that far on old Pythons too.
"""

import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
OLDEST_PYTHON = (3, 11)
NEWEST_PYTHON = (3, 14)
OLDEST_GLIBC = (2, 28)


def refusal() -> str:
    """Empty if this Python will do."""
    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        return (
            f"shardrec needs Python 3.11 to 3.14, for which FBGEMM has wheels, and this is "
            f"{platform.python_version()}. Name another, as in `make install PYTHON=python3.12`."
        )
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "shardrec needs the standard build of CPython, for which FBGEMM has wheels."
    library, version = platform.libc_ver()
    has_glibc = library == "glibc" and tuple(map(int, version.split(".")[:2])) >= OLDEST_GLIBC
    if not has_glibc or platform.machine() not in ("x86_64", "aarch64"):
        return "shardrec needs 64-bit Linux with glibc 2.28 or later, for which FBGEMM has wheels."
    return ""


def pin(package: str, list_name: str) -> str:
    lines = (HERE / f"{list_name}.txt").read_text().split()
    return next(line for line in lines if line.startswith(f"{package}=="))


def succeeds(*command: str) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def install_cpu_torch() -> bool:
    """From pip's own sources if they have that build, or else from PyTorch's, which uv knows."""
    torch = pin("torch", "cpu")
    if succeeds(*PIP, "--no-deps", f"{torch}+cpu"):
        return True
    with tempfile.TemporaryDirectory() as folder:
        uv = [os.path.join(folder, "bin", "uv"), "pip", "install", "--no-cache", "--no-deps"]
        return succeeds(*PIP, "--target", folder, pin("uv", "dev")) and succeeds(
            *uv, "--python", sys.executable, "--torch-backend", "cpu", torch
        )


def install(variant: str) -> None:
    if variant == "cpu" and not install_cpu_torch():
        print("PyTorch's CPU build is out of reach. The usual one follows, and takes about 5 GB.")
    pins = str(HERE / f"{variant}.txt")
    # --no-deps, because TorchRec would put FBGEMM's CUDA build over the CPU one.
    subprocess.run([*PIP, "--no-warn-conflicts", "--no-deps", "-r", pins], check=True)
    # This adds the libraries that the installed build of torch asks for.
    subprocess.run([*PIP, "--no-warn-conflicts", "-c", pins, "torch"], check=True)


if __name__ == "__main__":
    if refusal():
        sys.exit(refusal())
    if sys.argv[1] != "--check":
        try:
            install(sys.argv[1])
        except subprocess.CalledProcessError as error:
            sys.exit(error.returncode)  # pip has said why
