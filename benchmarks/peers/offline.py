"""Blocks network access, which some peer libraries attempt on import. Import this module first."""

import sys


def _refuse(event: str, arguments: tuple[object, ...]) -> None:
    is_remote = event == "socket.connect" and isinstance(arguments[1], tuple)
    if is_remote or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("The benchmarks run with no network.")


sys.addaudithook(_refuse)
