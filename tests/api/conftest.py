"""The product from outside, through an API that runs in the test's own process."""

import pytest

from tests.support import orders
from tests.support.jobs import Home, copy_of
from tests.support.site import site_of


@pytest.fixture(scope="session")
def first_day(tmp_path_factory):
    """A home with version 1 of `shop`, from `orders.JOB`. Do not change it."""
    folder = tmp_path_factory.mktemp("first-day")
    (folder / "data").mkdir()
    home = Home(folder / "home", orders.write(folder / "data"))
    home.train(orders.JOB)
    return home


@pytest.fixture
def site(tmp_path, first_day):
    with site_of(copy_of(tmp_path, first_day)) as site:
        yield site


@pytest.fixture
def empty_site(tmp_path):
    (tmp_path / "data").mkdir()
    with site_of(Home(tmp_path / "home", tmp_path / "data")) as site:
        yield site
