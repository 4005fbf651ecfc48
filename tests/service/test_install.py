"""The install script, and `doctor --fix`. Neither may download here, so pip gets local wheels."""

import importlib.util
import os
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest

from tests.support.processes import REPOSITORY


@pytest.fixture
def script():
    spec = importlib.util.spec_from_file_location("install", REPOSITORY / "requirements/install.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("version", [(3, 10), (3, 15)])
def test_a_python_without_an_fbgemm_wheel_is_refused_before_anything_is_made(tmp_path, version):
    for name in ("Makefile", "pyproject.toml", "requirements"):
        (tmp_path / name).symlink_to(REPOSITORY / name)
    (tmp_path / "sitecustomize.py").write_text(
        f"import platform, subprocess, sys, tempfile\nsys.version_info = {version}"
    )
    done = subprocess.run(
        ["make", "install", f"PYTHON={sys.executable}"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "PIP_NO_INDEX": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode and "needs Python 3.11 to 3.14" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_the_package_and_the_script_take_the_same_pythons(script):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    oldest, newest = script.OLDEST_PYTHON[1], script.NEWEST_PYTHON[1]
    assert project["requires-python"] == f">=3.{oldest},<3.{newest + 1}"


@pytest.mark.parametrize(("reachable", "attempts"), [("+cpu", 1), ("uv", 3), ("nothing", 2)])
def test_the_cpu_build_of_torch_is_tried_first(script, monkeypatch, capsys, reachable, attempts):
    commands = []

    def run(command, check=False, **_):
        commands.append(" ".join(command))
        return subprocess.CompletedProcess(
            command, int(not check and reachable not in commands[-1].replace(sys.executable, ""))
        )

    monkeypatch.setattr(script.subprocess, "run", run)
    script.install("cpu")
    assert len(commands) == attempts + 2 and "cpu.txt" in commands[attempts]
    assert ("about 5 GB" in capsys.readouterr().out) == (reachable == "nothing")


def test_fix_puts_the_cpu_build_of_fbgemm_over_another(tmp_path):
    stamp = '{{"version": "{}", "variant": "cpu"}}'
    for version in ("1.8.0", "1.9.0"):
        about = f"fbgemm_gpu_cpu-{version}.dist-info"
        with zipfile.ZipFile(tmp_path / f"fbgemm_gpu_cpu-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("fbgemm_gpu/__init__.py", "")
            wheel.writestr("fbgemm_gpu/docs/target.default.json.py", stamp.format(version))
            wheel.writestr(
                f"{about}/METADATA",
                f"Metadata-Version: 2.1\nName: fbgemm-gpu-cpu\nVersion: {version}\n",
            )
            wheel.writestr(
                f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"{about}/RECORD", "")
    # Its own packages come first, and then ours, which pip does not remove from outside.
    venv.create(tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    zipfile.ZipFile(tmp_path / "fbgemm_gpu_cpu-1.9.0-py3-none-any.whl").extractall(packages)
    (packages / "ours.pth").write_text("\n".join([str(REPOSITORY), *sys.path[1:]]))
    settings = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}

    def doctor(*flags):
        command = [tmp_path / "venv/bin/python", "-m", "service.cli", "doctor", *flags]
        done = subprocess.run(command, env=os.environ | settings, cwd=tmp_path, capture_output=True)
        return done.stdout.decode()

    assert "FAIL  FBGEMM 1.9.0 is installed" in doctor()
    assert "ok    FBGEMM 1.8.0, cpu build" in doctor("--fix")
