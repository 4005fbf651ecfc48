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
    """Raise the open-file limit, which is often only 1,024. Each connection needs one file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, 2 * MAX_CONNECTIONS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def connection_limit() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, max(files - _OTHER_FILES, files // 2))


def end_with_parent() -> None:
    """Stop this worker when its parent process dies, so that it does not keep the port."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return

    def wait_and_stop() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)  # so that requests in progress are still answered
        shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True)

    threading.Thread(target=wait_and_stop, daemon=True).start()
