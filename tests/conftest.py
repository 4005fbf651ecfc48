import os
import uuid

import pytest
import torch
from hypothesis import settings

from tests.support import news, shop
from tests.support.jobs import Home, with_models_of
from tests.support.postgres import Postgres, program
from tests.support.processes import need
from tests.support.s3 import S3Server

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for name in [name for name in os.environ if name.startswith(("SHARDREC_", "RAY_ADDRESS"))]:
    del os.environ[name]
# No test reaches a real store, whatever this machine is set up for.
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in ("AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN", "AWS_PROFILE"):
    os.environ.pop(name, None)
# The last bits of a score follow the thread count, which a FAISS search would change on the way.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--image", action="store_true", help="run the clusters from deploy/Dockerfile")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        store = getattr(item, "callspec", None) and item.callspec.params.get("store")
        needs_server = store == "postgresql" or {"postgres", "s3_server"} & {*item.fixturenames}
        if needs_server or "e2e" in item.nodeid.split("/"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    from training.machine import Machine

    if item.get_closest_marker("cuda") and not Machine.here().gpus:
        pytest.skip("there is no GPU that FBGEMM can use")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return shop.write(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, data):
    """A home with `clicks` (versions 1, at fp32, and 2), `stars` and `buys`. Do not change it."""
    home = Home(tmp_path_factory.mktemp("home"), data)
    home.train(shop.CLICKS | {"export": {"bits": 32, "keep": 1}})
    home.export("clicks", promote=False, bits=4, keep=0.5)
    home.train(shop.STARS)
    home.train(shop.BUYS)
    return home


@pytest.fixture(scope="session")
def blended(tmp_path_factory, data):
    """A home with `next`, an `auto` model of events in order. Do not change it."""
    home = Home(tmp_path_factory.mktemp("blended"), data)
    home.train(shop.NEXT)
    return home


@pytest.fixture(scope="session")
def newsroom(tmp_path_factory):
    """A home with `news`, trained on `news.small_site()` without a refit. Do not change it."""
    folder = tmp_path_factory.mktemp("newsroom")
    news.small_site().write(folder)
    home = Home(folder / "home", folder)
    home.train(news.JOB | {"model": {"dim": 16}, "train": {"epochs": 1, "refit": False}})
    return home


@pytest.fixture
def home(tmp_path, data):
    return Home(tmp_path / "home", data)


@pytest.fixture
def copied(tmp_path, trained):
    """A copy of `trained` to change."""
    return with_models_of(tmp_path / "copy", trained)


@pytest.fixture
def here(tmp_path):
    """An empty home whose jobs read the files that a test writes."""
    return Home(tmp_path / "home", tmp_path)


@pytest.fixture
def shop_home(tmp_path, trained, blended):
    """A copy of the models of both, to be given live data."""
    return with_models_of(tmp_path / "shop", trained, blended)


@pytest.fixture(scope="session")
def postgres():
    need(program("initdb") or "initdb")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    need("weed")
    with S3Server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """It has a bucket `shop`. The test's processes are pointed at it."""
    for name, value in s3_server.environment().items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def bucket(s3, postgres):
    """The variables of a new home in a bucket. The test sets them when it wants to."""
    return {
        "SHARDREC_STORAGE_URL": f"s3://shop/homes/{uuid.uuid4().hex}",
        "SHARDREC_DATABASE_URL": postgres.new_database(),
    }


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, monkeypatch):
    """Live data goes to each in turn, also that of the processes which the test starts."""
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").new_database()
        monkeypatch.setenv("SHARDREC_DATABASE_URL", url)
    return request.param
