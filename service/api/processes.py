"""What a server's processes need from the operating system."""

import multiprocessing
import os
import resource
import shutil
import signal
import threading

MAX_CONNECTIONS = 8192
_OTHER_FILES = 256  # models, the job database, uploads


def allow_many_files() -> None:
    """Each connection is an open file, and a process often starts with room for only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, 2 * MAX_CONNECTIONS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def connection_limit() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, max(files - _OTHER_FILES, files // 2))


def end_with_parent() -> None:
    """One of several workers must not keep the port after its supervisor has been killed."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return

    def wait_and_stop() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)  # so the requests in hand are still answered
        shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True)

    threading.Thread(target=wait_and_stop, daemon=True).start()
