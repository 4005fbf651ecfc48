"""Import this first. Some peers call home as they load; here they cannot."""

import sys


def _refuse(event: str, arguments: tuple[object, ...]) -> None:
    is_remote = event == "socket.connect" and isinstance(arguments[1], tuple)
    if is_remote or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("The benchmarks run with no network.")


sys.addaudithook(_refuse)
