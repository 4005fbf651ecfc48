"""The entry point of each container in the Compose cluster: `python -m service.node ROLE`."""

import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

_KEYS = {"SHARDREC_ADMIN_KEY": "admin", "SHARDREC_API_KEY": "api", "SHARDREC_EVENTS_KEY": "events"}


def make_secrets(*paths: str) -> None:
    """Write a random token to each path that does not exist yet."""
    for path in map(Path, paths):
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
                file.write(secrets.token_urlsafe(32))
            # Readable by all: Prometheus runs as another user, and the volume limits access.
            os.chmod(file.name, 0o644)
            os.replace(file.name, path)


def start_ray(*arguments: str) -> NoReturn:
    from training.executors.on_ray.embedded import offline_environment
    from training.executors.on_ray.start import agent_logs, patient_start

    os.environ["SHARDREC_REAL_HOME"] = os.path.expanduser("~")
    os.environ.update(offline_environment(Path(tempfile.mkdtemp(prefix="ray-home-"))))
    # Pass the address explicitly: by default Ray finds it by opening a socket to a public address.
    address = socket.gethostbyname(socket.gethostname())
    with patient_start():
        from ray.scripts.scripts import main

        sys.argv = ["ray", "start", "--block", f"--node-ip-address={address}", *arguments]
        try:
            sys.exit(main())
        finally:  # with `--block`, Ray exits only when the node has failed
            scratch = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray")
            print(agent_logs(scratch), end="", file=sys.stderr)


def serve(folder: str, *arguments: str) -> NoReturn:
    """Run `shardrec serve` with the keys in `folder`, unless the environment sets them."""
    for variable, name in _KEYS.items():
        path = Path(folder) / name
        if not os.environ.get(variable) and path.exists():
            os.environ[variable] = path.read_text()
    os.execvp("shardrec", ["shardrec", "serve", *arguments])


def probe(target: str) -> None:
    """Run a health check: fetch the URL `target`, or for "raylet" check that that process runs."""
    if target == "raylet":
        import psutil

        names = (process.info["name"] for process in psutil.process_iter(["name"]))
        sys.exit(0 if target in names else 1)
    from urllib.request import ProxyHandler, build_opener

    build_opener(ProxyHandler({})).open(target, timeout=5)


if __name__ == "__main__":
    roles: dict[str, Callable[..., None]] = {
        "secrets": make_secrets,
        "ray": start_ray,
        "serve": serve,
        "probe": probe,
    }
    roles[sys.argv[1]](*sys.argv[2:])
