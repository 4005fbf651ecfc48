"""Lets one test drive both clients, and puts a network that fails between a client and a server."""

import asyncio
import inspect
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from shardrec_client import AsyncClient, AsyncEventBatcher, Client


class Awaited:
    """Runs an async object's methods in a loop that goes on between them."""

    def __init__(self, target, loop):
        self._target = target
        self._loop = loop

    def __getattr__(self, name):
        def call(*arguments, **options):
            value = getattr(self._target, name)(*arguments, **options)
            if isinstance(value, AsyncEventBatcher):
                return Awaited(value, self._loop)
            assert inspect.iscoroutine(value)
            return asyncio.run_coroutine_threadsafe(value, self._loop).result()

        return call


@contextmanager
def connected(kind, url, key=None, **options):
    if kind == "sync":
        with Client(url, key, trust_env=False, **options) as client:
            yield client
        return
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    client = Awaited(AsyncClient(url, key, trust_env=False, **options), loop)
    try:
        yield client
    finally:
        client.close()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class FaultyProxy(ThreadingHTTPServer):
    """Each request meets the next of `faults`, and is passed on once they have run out.

    `502` never reaches the server. `lost` does, and its reply is dropped. `hang` gets no reply.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = httpx.Client(base_url=upstream, timeout=120, trust_env=False)
        self.faults = []
        self.requests = 0
        self.is_over = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.is_over.set()
        self.shutdown()
        self.server_close()
        self.upstream.close()


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        proxy.requests += 1
        fault = proxy.faults.pop(0) if proxy.faults else None
        if fault == "502":
            return self.send_error(502)
        if fault == "hang":
            return proxy.is_over.wait()
        headers = [(name, value.encode("latin-1")) for name, value in self.headers.items()]
        reply = proxy.upstream.request(self.command, self.path, content=body, headers=headers)
        if fault != "lost":
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers.get("content-type", ""))
            self.end_headers()
            self.wfile.write(reply.content)

    do_GET = do_PATCH = do_POST = do_PUT = relay

    def log_message(self, *arguments):
        pass
