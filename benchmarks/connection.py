"""A minimal HTTP client for timing a server. The overhead of httpx would hide the server's time."""

import json
from http.client import HTTPConnection
from typing import Any


class ModelConnection:
    """A keep-alive connection to one model's routes, and so to one server process."""

    def __init__(self, url: str, name: str) -> None:
        self.http = HTTPConnection(url.removeprefix("http://"), timeout=120)
        self._name = name

    def send(self, method: str, route: str, body: bytes) -> Any:
        self.http.request(method, f"/v1/models/{self._name}/{route}", body)
        reply = self.http.getresponse()
        text = reply.read()
        if reply.status >= 300:
            raise RuntimeError(text)
        return json.loads(text) if text else None

    def call(self, method: str, route: str, **body: object) -> Any:
        return self.send(method, route, json.dumps(body).encode())
