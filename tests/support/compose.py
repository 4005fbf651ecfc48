"""Runs docker-compose.yml without Docker: each container's own command and environment, in a
network namespace of its own on a private bridge. Volumes are folders."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from tests.support import postgres
from tests.support.processes import REPOSITORY, wait_for

SERVICES = yaml.safe_load((REPOSITORY / "docker-compose.yml").read_text())["services"]
# Ray's workers take the head's temporary path, and race for its socket names if they share the
# folder. So each container mounts a folder of its own there, as each has its own /tmp in Docker.
_ENTER = """set -e
mount --bind "$1" /etc/hosts
hostname "$2"
mkdir -p "$RAY_TMPDIR/$2"
mount --bind "$RAY_TMPDIR/$2" "$RAY_TMPDIR"
shift 2
exec "$@"
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Compose:
    def __init__(self, folder):
        self.folder, self._prefix, self.containers = folder, f"shardrec{os.getpid()}-", {}
        for name, service in SERVICES.items():
            if "profiles" not in service:
                count = service.get("deploy", {}).get("replicas")
                self.containers |= {
                    f"{name}-{n + 1}" if count else name: service for n in range(count or 1)
                }
        self._started = {}
        self._database = None
        self.addresses = {
            name: f"10.213.0.{n}" for n, name in enumerate([*self.containers, "client"], 2)
        }

    def __enter__(self):
        switch = self._prefix + "switch"
        # Ray's sockets need a short path.
        self._temporary = tempfile.mkdtemp(dir="/tmp")
        ip("netns", "add", switch)
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for number, (name, address) in enumerate(self.addresses.items()):
            ip("netns", "add", namespace := self._prefix + name)
            pair = f"port{number} up master bridge0 type veth peer eth0 netns {namespace}"
            ip("-n", switch, "link", "add", *pair.split())
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", namespace, "link", "set", link, "up")
        hosts = {"localhost": "127.0.0.1"} | self.addresses
        (self.folder / "hosts").write_text("".join(f"{a} {name}\n" for name, a in hosts.items()))
        return self

    def __exit__(self, *_):
        for name in [*self.addresses, "switch"]:
            with suppress(subprocess.CalledProcessError):
                self.kill(name)
                ip("netns", "delete", self._prefix + name)
        for folder in filter(None, [self._temporary, self._database]):
            shutil.rmtree(folder)

    def _in_folders(self, name, text):
        for volume in self.containers.get(name, {}).get("volumes", []):
            source, target = volume.split(":")[:2]
            (self.folder / source).mkdir(exist_ok=True)
            flag, equals, path = text.rpartition("=")
            if path == target or path.startswith(f"{target}/"):
                return f"{flag}{equals}{self.folder / source}{path.removeprefix(target)}"
        return text

    def run(self, name, command, environment=None, **options):
        given = self.containers.get(name, {}).get("environment", {}) | (environment or {})
        variables = {key: self._in_folders(name, value) for key, value in given.items()}
        variables |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "RAY_TMPDIR": self._temporary,
        }
        enter = ["ip", "netns", "exec", self._prefix + name, "unshare", "--uts"]
        enter += ["sh", "-c", _ENTER, "-", self.folder / "hosts", name]
        arguments = [self._in_folders(name, str(part)) for part in command]
        return subprocess.Popen([*enter, *arguments], env=variables, cwd=self.folder, **options)

    def _command(self, name):
        """The database has none of its own. This does what its image would with its settings."""
        if "command" in self.containers[name]:
            return self.containers[name]["command"]
        settings = self.containers[name]["environment"]
        assert settings["POSTGRES_USER"] == postgres.USER
        password = Path(self._in_folders(name, settings["POSTGRES_PASSWORD_FILE"])).read_text()
        self._database = self._database or postgres.new_cluster(password)
        return postgres.server_command(self._database, "0.0.0.0", 5432)

    def start(self, name):
        with (self.folder / f"{name}.log").open("a") as log:
            process = self.run(name, self._command(name), stdout=log, stderr=log)
        self._started[name] = process
        return process

    def restart_the_stopped(self):
        """As `restart: unless-stopped` does. A Ray node that fails to join a new head exits."""
        for name, process in list(self._started.items()):
            if process.poll() is not None and self.containers[name]["restart"] != "no":
                self.kill(name)
                self.start(name)

    def wait_until_healthy(self, name):
        check = self.containers[name]["healthcheck"]["test"][1:]
        wait_for(lambda: self.run(name, check, stderr=subprocess.DEVNULL).wait() == 0)

    def up(self):
        started = {}
        for name, service in self.containers.items():
            for other, needs in service.get("depends_on", {}).items():
                if needs["condition"] == "service_healthy":
                    self.wait_until_healthy(other)
                else:
                    assert started[other].wait() == 0
            started[name] = self.start(name)
        for name in (name for name, service in self.containers.items() if "healthcheck" in service):
            self.wait_until_healthy(name)

    def kill(self, name):
        """Every process of the container, as `docker kill` would."""
        while pids := ip("netns", "pids", self._prefix + name).split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)

    def call(self, method, url, key, **options):
        """From the client's namespace, which a thread can enter by itself."""

        def send():
            with open(f"/run/netns/{self._prefix}client") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            name, _, rest = url.partition(":")
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            return httpx.request(
                method,
                f"http://{self.addresses[name]}:{rest}",
                headers=headers,
                timeout=60,
                trust_env=False,
                **options,
            )

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(send).result()
