"""A server reaches only data, and nothing that a user wrote runs elsewhere."""

import io
import signal
import subprocess
import sys

import pandas as pd
import pytest

from tests.support import orders
from tests.support.processes import command, environment

OTHERS = ["shop.db", "requirements.txt", "secrets.yaml", "credentials", "service-account.json"]


@pytest.mark.parametrize("name", OTHERS)
def test_other_files_are_neither_read_nor_written(empty_site, name):
    site = empty_site
    (site.home.data / name).write_text("user,item\nhunter2,1\n")
    for query in ("", "?replace=true"):
        site.call("PUT", f"data/{name}{query}", status=422, content=b"")
    for path in (name, "*", "."):
        assert "hunter2" not in str(site.call("POST", "samples", {"path": path}, 422))
    assert site.call("GET", "data")["entries"] == []
    assert "hunter2" in (site.home.data / name).read_text()


def test_an_upload_replaces_only_an_upload_unless_told(empty_site):
    def upload(content, status, query=""):
        empty_site.call("PUT", f"data/orders.csv{query}", status=status, content=content)
        return file.read_bytes()

    file = empty_site.home.data / "orders.csv"
    file.write_bytes(b"by hand")
    assert upload(b"first", 409) == b"by hand"
    assert upload(b"first", 201, "?replace=true") == b"first"
    assert upload(b"second", 201) == upload(b"", 409) == b"second"
    file.write_bytes(b"edited since")
    assert upload(b"third", 409) == b"edited since"
    assert [path.name for path in empty_site.home.data.iterdir()] == ["orders.csv"]


@pytest.mark.parametrize(
    "header", ["X-Forwarded-For", "Forwarded", "X-Real-IP", "Via", "X-Forwarded-Proto"]
)
def test_without_keys_a_forwarded_request_is_refused(empty_site, header):
    refusal = empty_site.call("GET", "models", status=403, headers={header: "for=127.0.0.1"})
    assert "SHARDREC_ADMIN_KEY" in refusal["detail"]


def test_csv_output_holds_no_formula_and_keeps_plain_ids(site):
    formulas = ['=HYPERLINK("x","y")', "+1+1", "-2+3|'cmd'!A0", "@SUM(A1)", "=1"]
    plain = ["-abc", "-12.5", "-1e+5", "+44 20 7946", "@handle", "a=b"]
    site.send(*({"user": user, "item": "22423"} for user in formulas + plain))
    printed = command(site.home, "recommend", "shop", "--all-users", "-k1").stdout
    users = set(pd.read_csv(io.StringIO(printed), dtype=str).user) - set(orders.CUSTOMERS)
    assert users == {*plain, *(f"'{each}" for each in formulas)}


INTERRUPTED = """
import os, signal, sys, time
from service.cli.main import main
from recommender.storage import s3

# It comes when the last part has been sent, and the object has not yet been put together.
s3._PART_BYTES = 1000
s3._client().meta.events.register(
    "after-call.s3.UploadPart",
    lambda **_: (os.kill(os.getpid(), signal.SIGINT), time.sleep(2)) and None,
)
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def test_ctrl_c_during_an_upload_leaves_the_object_as_it_was(first_day, s3):
    s3.put("s3://shop/lists.csv", b"yesterday's")
    arguments = ["recommend", "shop", "--all-users", "--output=s3://shop/lists.csv"]
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, *arguments], env=environment(first_day)
    )
    assert done.returncode in (130, -signal.SIGINT)
    assert s3.get("s3://shop/lists.csv") == b"yesterday's"
