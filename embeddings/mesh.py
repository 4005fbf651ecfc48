"""Sockets between the ranks of one machine.

gloo hands each message to two helper threads. Where the ranks keep every core busy, a collective
waits about a millisecond for those to be scheduled. Here the caller does the work itself.
"""

from __future__ import annotations

import os
import secrets
import select
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

_MOST_RANKS = 8  # each sends to each, which gloo's rings avoid
_PATIENCE_SECONDS = 30 * 60
_Waits = Iterator[tuple[socket.socket, int]]


class Mesh:
    def __init__(self, rank: int, links: dict[int, socket.socket]) -> None:
        self.rank, self.size, self._links = rank, len(links) + 1, links

    @staticmethod
    def connect() -> Mesh | None:
        """On every rank of the process group. None unless they are few, and on one machine."""
        rank, size = dist.get_rank(), dist.get_world_size()
        if size == 1:
            return Mesh(0, {})
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        machine, secret = (boot, os.readlink("/proc/self/ns/net")), secrets.token_bytes(16)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")  # an abstract address, which leaves no file behind
            listener.listen(size)
            listener.settimeout(_PATIENCE_SECONDS)
            peers: list[Any] = [None] * size
            dist.all_gather_object(peers, (machine, listener.getsockname(), secret))
            if size > _MOST_RANKS or any(peer[0] != machine for peer in peers):
                return None
            links = {}
            for other, (_, address, _) in enumerate(peers[:rank]):
                links[other] = socket.socket(socket.AF_UNIX)
                links[other].connect(address)
                links[other].sendall(secret)
            awaited = {peers[other][2]: other for other in range(rank + 1, size)}
            while awaited:
                link, _ = listener.accept()
                if (caller := awaited.pop(link.recv(len(secret)), None)) is not None:
                    links[caller] = link
        for link in links.values():
            link.setblocking(False)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        return Mesh(rank, links)

    def swap(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send each rank its part, and return what each sent: flat, and of one dtype."""
        found = [np.ascontiguousarray(part).reshape(-1) for part in parts]
        tasks = [_send(link, found[other]) for other, link in self._links.items()]
        tasks += [_receive(link, found, other) for other, link in self._links.items()]
        while waits := {task: wait for task in tasks if (wait := next(task, None))}:
            tasks, poller = list(waits), select.poll()
            for link in self._links.values():
                if events := sum(event for own, event in waits.values() if own is link):
                    poller.register(link, events)
            if not poller.poll(1000 * _PATIENCE_SECONDS):
                raise TimeoutError("A worker has stopped answering.")
        return found

    def add_up(self, values: np.ndarray) -> None:
        """In place. Every rank adds in the same order, so that all get the same bits."""
        if self._links:
            first, *others = self.swap([values] * self.size)
            values[:] = sum(others, first)


def _send(link: socket.socket, values: np.ndarray) -> _Waits:
    for view in (memoryview(len(values).to_bytes(8)), values.view(np.uint8).data):
        while view:
            try:
                view = view[link.send(view) :]
            except BlockingIOError:
                yield link, select.POLLOUT


def _receive(link: socket.socket, found: list[np.ndarray], other: int) -> _Waits:
    yield from _fill(link, memoryview(count := bytearray(8)))
    found[other] = np.empty(int.from_bytes(count), found[other].dtype)
    yield from _fill(link, found[other].view(np.uint8).data)


def _fill(link: socket.socket, view: memoryview) -> _Waits:
    while view:
        try:
            count = link.recv_into(view)
        except BlockingIOError:
            yield link, select.POLLIN
            continue
        if not count:
            raise ConnectionError("A worker has gone.")
        view = view[count:]
