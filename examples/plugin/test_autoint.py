"""The checks that shardrec publishes for a ranking network."""

from collections.abc import Callable

import pytest
from shardrec_autoint import AutoInt

from shardrec.testing import contract


@pytest.mark.parametrize("check", contract(AutoInt, heads=2), ids=str)
def test_contract(check: Callable[[], None]) -> None:
    check()
