import pytest

from tests.support.image import ENCODER, built_image
from tests.support.jobs import copy_of
from tests.support.processes import serving


@pytest.fixture(scope="session")
def served_home(tmp_path_factory, trained):
    return copy_of(tmp_path_factory.mktemp("served"), trained)


@pytest.fixture(scope="session")
def server(served_home):
    """With no keys. Tests that share it leave the live versions as they found them."""
    with serving(served_home) as running:
        yield running


@pytest.fixture(scope="session")
def image(request):
    """None, unless the clusters are to run from the image."""
    if not request.config.getoption("image"):
        yield None
        return
    with built_image(TEXT_ENCODER=ENCODER) as built:
        yield built
