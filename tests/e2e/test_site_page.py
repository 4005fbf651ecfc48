"""Runs the commands of docs/site.md, as they are written."""

import json
import re

from tests.support import orders
from tests.support.manual import ids, run
from tests.support.processes import REPOSITORY, need, serving


def test_every_command_does_what_the_page_says(here):
    need("curl")
    need("jq")
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/site.md").read_text(), re.S)
    orders.write(here.data)
    here.train(orders.JOB)
    with serving(here) as server:
        output = run(here, blocks, server.url.removeprefix("http://"))
        history = server.call("GET", "models/shop/users/17850")["history"]

    *_, home, page, events, in_browser = map(json.loads, filter(None, output.splitlines()))
    listed = [id for widget in page["widgets"] for id in ids(widget)]
    assert listed[:8] == ids(home) and len(set(listed)) == 22
    assert not set(listed) & set(orders.SKUS[9::10])
    assert events["accepted"] == 1 and history[-1]["type"] == "view"
    assert {(*item["fields"], item["score"]) for item in in_browser["items"]} == {("title", 0)}
