"""Runs docker-compose.yml without Docker: each container's own command and environment, in a
network namespace of its own on a private bridge. Volumes are folders.

With an image, our containers also have its file system and its user, and their volumes are mounts.
"""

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
import pytest
import yaml

from tests.support import postgres
from tests.support.processes import REPOSITORY, need, wait_for

SERVICES = yaml.safe_load((REPOSITORY / "docker-compose.yml").read_text())["services"]
# Ray's workers take the head's temporary path, and race for its socket names if they share the
# folder. So each container mounts a folder of its own there, as each has its own /tmp in Docker.
_ENTER = """set -e
mount --bind "$1" /etc/hosts
hostname "$2"
mkdir -p "$RAY_TMPDIR/$2"
mount --bind "$RAY_TMPDIR/$2" "$RAY_TMPDIR"
cd "$RAY_TMPDIR"
shift 2
exec "$@"
"""
# The same in an image.
_ENTER_IMAGE = """set -e
hostname "$2"
own="$RAY_TMPDIR/$2"
for each in dev proc sys; do mount --rbind /$each "$own/root/$each"; done
mount -t tmpfs tmpfs "$own/root/dev/shm"
touch "$own/root/etc/hosts"
mount --bind "$1" "$own/root/etc/hosts"
for volume in $VOLUMES; do
  target=${volume#*:}
  mount --bind "${volume%%:*}" "$own/root${target%:*}" -o "${volume##*:}"
done
shift 2
exec env -u RAY_TMPDIR chroot --userspec="$AS_USER:$AS_USER" "$own/root" env -C "$HOME" "$@"
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Compose:
    def __init__(self, folder, services=SERVICES, image=None):
        self.folder, self._prefix, self.containers = folder, f"shardrec{os.getpid()}-", {}
        self.image = image
        for name, service in services.items():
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
        os.chmod(self._temporary, 0o755)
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
        for root in Path(self._temporary).glob("*/root"):
            subprocess.run(["umount", root], check=True)
        for folder in filter(None, [self._temporary, self._database]):
            shutil.rmtree(folder)

    def _in_folders(self, name, text):
        """A path in no volume, as `/data` may be, lies in the container's own folder."""
        for volume in self.containers.get(name, {}).get("volumes", []):
            source, target = volume.split(":")[:2]
            (self.folder / source).mkdir(exist_ok=True)
            flag, equals, path = text.rpartition("=")
            if path == target or path.startswith(f"{target}/"):
                return f"{flag}{equals}{self.folder / source}{path.removeprefix(target)}"
        return f"{self._temporary}{text}" if text.startswith("/data/") else text

    def own_folder(self, name):
        """Return where the host finds what a container writes outside its volumes."""
        return Path(self._temporary, name, "upper" if self.image else "")

    def run(self, name, command, environment=None, own_processes=False, **options):
        service = self.containers.get(name, {})
        variables = service.get("environment", {}) | (environment or {})
        arguments = list(map(str, command))
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        if self.image and service.get("image") == "shardrec:cpu":
            script = _ENTER_IMAGE
            variables = self.image.environment | variables | self._mounts(name, service)
            variables |= {"HOME": self.image.folder, "AS_USER": self.image.user}
        else:
            script = _ENTER
            variables = {key: self._in_folders(name, value) for key, value in variables.items()}
            variables |= {"PATH": path, "HOME": self._temporary}
            arguments = [self._in_folders(name, part) for part in arguments]
        variables["RAY_TMPDIR"] = self._temporary
        enter = [shutil.which("ip"), "netns", "exec", self._prefix + name, "unshare", "--uts"]
        enter += ["--pid", "--fork", "--mount-proc"] * own_processes
        enter += ["sh", "-c", script, "-", self.folder / "hosts", name]
        return subprocess.Popen([*enter, *arguments], env=variables, cwd=self.folder, **options)

    def _mounts(self, name, service):
        """A container writes to a layer of its own. A volume has the owner of its place there."""
        own = Path(self._temporary, name)
        if not own.exists():
            for part in ("upper", "work", "root"):
                (own / part).mkdir(parents=True)
            layers = f"lowerdir={self.image.root},upperdir={own}/upper,workdir={own}/work"
            subprocess.run(
                ["mount", "-t", "overlay", "-o", layers, "layers", own / "root"], check=True
            )
        volumes = []
        for source, target, mode in (
            [*each.split(":"), "rw"][:3] for each in service.get("volumes", ())
        ):
            (self.folder / source).mkdir(exist_ok=True)
            os.chown(self.folder / source, Path(f"{self.image.root}{target}").stat().st_uid, -1)
            volumes.append(f"{self.folder / source}:{target}:{mode}")
        return {"VOLUMES": " ".join(volumes)}

    def _command(self, name):
        """The database has none of its own. This does what its image would with its settings."""
        if "command" in self.containers[name]:
            return self.containers[name]["command"]
        settings = self.containers[name]["environment"]
        assert settings["POSTGRES_USER"] == postgres.USER
        password = (
            settings.get("POSTGRES_PASSWORD")
            or Path(self._in_folders(name, settings["POSTGRES_PASSWORD_FILE"])).read_text()
        )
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
            if process.poll() is not None and self.containers[name].get("restart") != "no":
                self.kill(name)
                self.start(name)

    def wait_until_healthy(self, name):
        check = self.containers[name]["healthcheck"]["test"][1:]
        wait_for(lambda: self.run(name, check, stderr=subprocess.DEVNULL).wait() == 0)

    def up(self, but=()):
        started = {}
        containers = {name: each for name, each in self.containers.items() if name not in but}
        for name, service in containers.items():
            for other, needs in service.get("depends_on", {}).items():
                if needs["condition"] == "service_healthy":
                    self.wait_until_healthy(other)
                else:
                    assert started[other].wait() == 0
            started[name] = self.start(name)
        for name in (name for name, service in containers.items() if "healthcheck" in service):
            self.wait_until_healthy(name)

    def kill(self, name):
        """Every process of the container, as `docker kill` would."""
        while pids := ip("netns", "pids", self._prefix + name).split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)

    def set_link(self, name, state):
        """`down` pulls the container's cable."""
        port = f"port{list(self.addresses).index(name)}"
        ip("-n", self._prefix + "switch", "link", "set", port, state)

    def as_client(self, work):
        """Call it in the client's namespace, which a thread can enter by itself."""

        def enter_and_work():
            with open(f"/run/netns/{self._prefix}client") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return work()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(enter_and_work).result()

    def call(self, method, url, key, **options):
        name, _, rest = url.partition(":")
        address = f"http://{self.addresses[name]}:{rest}"
        options |= {"headers": {"Authorization": f"Bearer {key}"} if key else {}, "timeout": 60}
        return self.as_client(
            lambda: httpx.request(method, address, trust_env=False, verify=False, **options)
        )


def need_namespaces():
    need("ip")
    need(postgres.program("initdb") or "initdb")
    if subprocess.run(
        ["unshare", "--net", "--mount", "--uts", "true"], capture_output=True
    ).returncode:
        pytest.skip("network namespaces need root")
