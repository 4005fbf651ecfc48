"""A real PostgreSQL server in a folder of its own."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psycopg

USER = "shardrec"
# PostgreSQL refuses to run as root.
AS_OWNER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.geteuid() == 0)


def program(name):
    """Debian keeps the server's programs off the path. None if it is not installed."""
    folders = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    return shutil.which(name, path=os.pathsep.join(folders))


def new_cluster(password):
    """A folder whose `data` is ready to be served, to any host that has the password."""
    folder = Path(tempfile.mkdtemp(prefix="postgres-"))
    (folder / "password").write_text(password)
    if AS_OWNER:
        for path in (folder, folder / "password"):
            os.chown(path, 65534, 65534)
    options = [f"--username={USER}", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
    command = [*AS_OWNER, program("initdb"), *options, "--encoding=UTF8", "--no-locale", "data"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (folder / "data/pg_hba.conf").write_text("host all all all scram-sha-256\n")
    return folder


def server_command(folder, address, port):
    return [
        *AS_OWNER,
        program("postgres"),
        "-D",
        folder / "data",
        "-h",
        address,
        f"-p{port}",
        "-k",
        "",
    ]


class Postgres:
    """On loopback."""

    def __enter__(self):
        password = uuid.uuid4().hex
        self._folder = new_cluster(password)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._url = f"postgresql://{USER}:{password}@127.0.0.1:{self._port}"
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        # All of a process's tests share this server, and their homes' pools may outlive them.
        command = [*server_command(self._folder, "127.0.0.1", self._port), "-N400"]
        self._process = subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL)
        for _ in range(1200):
            assert self._process.poll() is None, "PostgreSQL did not start"
            try:
                return psycopg.connect(f"{self._url}/postgres").close()
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise TimeoutError("PostgreSQL does not answer")

    def crash(self):
        """It stops at once, and must recover from its write-ahead log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def new_database(self):
        """Its URL."""
        name = f"live_{uuid.uuid4().hex}"
        with psycopg.connect(f"{self._url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._url}/{name}"
