"""Runs the shell commands on a page of the manual."""

import os
import re
import subprocess
from pathlib import Path

from tests.support.processes import REPOSITORY, SHARDREC, environment


def blocks_of(page):
    """Return the blocks before the one that starts the server, and those after it."""
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.S)
    serve = blocks.index("shardrec serve\n")
    return blocks[:serve], blocks[serve + 1 :]


def run(home, blocks, address=""):
    script = "".join(blocks).replace("127.0.0.1:8000", address)
    curl = 'curl() { command curl --fail-with-body --noproxy "*" "$@"; echo; }\n'
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", curl + script],
        env=environment(home, PATH=f"{Path(SHARDREC).parent}:{os.environ['PATH']}"),
        cwd=home.data,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def ids(reply):
    return [item["id"] for item in reply["items"]]
