"""Builds deploy/Dockerfile with buildah, which needs no daemon and pulls nothing."""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import REPOSITORY, need

BASE = "python:3.11-slim"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


@dataclass(frozen=True)
class Image:
    root: Path
    user: str
    folder: str
    environment: dict[str, str]


def buildah(*arguments):
    command = [need("buildah"), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _make_stand_in():
    """Debian with its own Python 3.11, for a machine that has not pulled the base image."""
    container = buildah("from", "scratch")
    try:
        root = Path(buildah("mount", container))
        packages = "--include=python3,python3-pip,python-is-python3,ca-certificates"
        bootstrap = [need("mmdebstrap"), "--variant=apt", packages, "bookworm", root]
        subprocess.run(bootstrap, check=True)
        (root / "usr/lib/python3.11/EXTERNALLY-MANAGED").unlink()
        buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        buildah("commit", container, BASE)
    finally:
        buildah("rm", container)


def _borrowed_settings(folder):
    """Return the flags that lend a build this machine's pip settings and certificates."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    pairs = re.findall(r"^[^.]+\.([\w-]+)=(.*)$", listed, re.MULTILINE)
    settings = {name: ast.literal_eval(value) for name, value in pairs}
    lines = [f"{name} = {value}" for name, value in settings.items()]
    (folder / "pip.conf").write_text("\n".join(["[global]", *lines]))
    paths = {_CERTIFICATES}
    for word in " ".join(settings.values()).split():
        if word.startswith("file://"):  # an index, whose files lie beside it
            paths.add(os.path.dirname(word.removeprefix("file://")))
        elif word.startswith("/"):
            paths.add(word)
    flags = [f"--volume={path}:{path}:ro" for path in paths if os.path.exists(path)]
    names = ("SSL_CERT_FILE", "HF_HUB_DISABLE_XET")
    for name in filter(os.environ.get, names):
        flags += [f"--env={name}", f"--unsetenv={name}"]
    return [*flags, f"--volume={folder}/pip.conf:/etc/pip.conf:ro"]


@contextmanager
def built_image(**arguments):
    """Yield the image, with its file system mounted. Its layers stay, for the next build."""
    names = buildah("images", "--format={{.Name}}:{{.Tag}}").split()
    if not any(name.endswith(f"/{BASE}") for name in names):
        _make_stand_in()
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--isolation=chroot", "--pull-never", "--layers", "--tag=shardrec:test"]
        flags += _borrowed_settings(Path(folder))
        flags += [f"--build-arg={name}={value}" for name, value in arguments.items()]
        print(buildah("bud", *flags, f"--file={REPOSITORY}/deploy/Dockerfile", REPOSITORY))
    container = buildah("from", "--pull-never", "shardrec:test")
    try:
        config = json.loads(buildah("inspect", container))["OCIv1"]["config"]
        environment = dict(each.split("=", 1) for each in config["Env"])
        root = Path(buildah("mount", container))
        yield Image(root, config["User"], config["WorkingDir"], environment)
    finally:
        buildah("rm", container)
