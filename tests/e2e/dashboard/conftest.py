"""One server with a key for each file of tests. Its cluster is not there, so jobs only wait."""

import pytest
from playwright.sync_api import expect

from tests.support import orders
from tests.support.browser import (
    KEY,
    chromium,
    sign_in,
    watched_page,
)
from tests.support.jobs import copy_of
from tests.support.processes import free_port, serving


@pytest.fixture(scope="module")
def site(tmp_path_factory, trained, blended):
    """Its home has `clicks` in three versions, `stars`, `buys` and `next`."""
    home = copy_of(tmp_path_factory.mktemp("dashboard"), trained, blended)
    home.export("clicks", promote=False, bits=8, keep=1)
    orders.write(home.data)
    return home


@pytest.fixture(scope="module")
def server(site):
    cluster = f"--ray-address=http://127.0.0.1:{free_port()}"
    with serving(site, cluster, SHARDREC_ADMIN_KEY=KEY, SHARDREC_API_KEY="lesser") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, server):
    with watched_page(browser, server.url) as page:
        page.goto("/")
        sign_in(page)
        expect(page.get_by_role("heading", name="Models")).to_be_visible()
        yield page
