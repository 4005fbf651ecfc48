import shutil

import pytest

from tests.support.jobs import Home
from tests.support.processes import serving


@pytest.fixture(scope="session")
def served_home(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("served")
    shutil.copytree(trained.path / "models", folder / "home" / "models")
    return Home(folder / "home", shutil.copytree(trained.data, folder / "data"))


@pytest.fixture(scope="session")
def server(served_home):
    """With no keys. Tests that share it leave the live versions as they found them."""
    with serving(served_home) as running:
        yield running
