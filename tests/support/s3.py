"""A real S3 server, SeaweedFS, on loopback. And a relay that can cut its connections."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # before any client is made

from pyarrow import fs

_PORT_FLAGS = [
    f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def server_command(folder, secret, address):
    keys = [{"accessKey": "shardrec", "secretKey": secret}]
    identity = {"name": "shardrec", "credentials": keys, "actions": ["Admin"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", f"-dir={folder}", f"-ip={address}", "-master.telemetry=false"]
    command += ["-master.peers=none", "-volume.max=1000", "-volume.minFreeSpace=0"]
    command += ["-s3", f"-s3.config={folder}/keys.json", "-s3.port.iceberg=0"]
    return command + [f"-{part}.localSocket={folder / part}.sock" for part in ("filer", "s3")]


class S3Server:
    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="s3-"))
        self.secret = uuid.uuid4().hex
        with ExitStack() as stack:
            ports = {
                flag: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for flag in _PORT_FLAGS
            }
        self.port = ports["-s3.port"]
        command = server_command(self._folder, self.secret, "127.0.0.1")
        command += [f"{flag}={port}" for flag, port in ports.items()]
        self._process = subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL)
        self.client = fs.S3FileSystem(
            access_key="shardrec",
            secret_key=self.secret,
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{self.port}",
            allow_bucket_creation=True,
        )
        for _ in range(1200):
            assert self._process.poll() is None, "SeaweedFS did not start"
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                self.client.create_dir("shop")
                self.put("s3://shop/ready", b"yes")
                return self
            time.sleep(0.05)
        raise TimeoutError("SeaweedFS does not answer")

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)

    def environment(self, port=None):
        return {
            "AWS_ACCESS_KEY_ID": "shardrec",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
        }

    def put(self, url, content):
        with self.client.open_output_stream(url.removeprefix("s3://"), compression=None) as file:
            file.write(content)

    def get(self, url):
        with self.client.open_input_file(url.removeprefix("s3://")) as file:
            return file.read()


class CuttingRelay:
    """Passes bytes to and from a local port, and hangs up `cuts` times, amid a long reply."""

    def __init__(self, target_port, after_bytes, cuts):
        self._target_port = target_port
        self._after_bytes = after_bytes
        self.cuts = cuts
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target_port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, sink):
        passed = 0
        with suppress(OSError):
            while block := source.recv(1 << 16):
                passed += len(block)
                if passed > self._after_bytes and self.cuts > 0:
                    self.cuts -= 1
                    break
                sink.sendall(block)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
