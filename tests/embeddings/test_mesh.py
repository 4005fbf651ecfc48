import numpy as np
import pytest

from embeddings.mesh import Mesh
from tests.support.ranks import on_ranks


def part(sender, receiver):
    """From nothing to far more than a socket's buffer holds."""
    return np.arange(sender * receiver * 1_000_000) + 10 * sender + receiver


def talk():
    mesh = Mesh.connect()
    found = mesh.swap([part(mesh.rank, other) for other in range(3)])
    assert all(np.array_equal(own, part(other, mesh.rank)) for other, own in enumerate(found))
    values = np.random.default_rng(mesh.rank).standard_normal(1000, np.float32)
    mesh.add_up(values)
    if mesh.rank:
        with pytest.raises(ConnectionError):  # rank 0 has left
            mesh.swap([values] * 3)
    return values


def test_three_ranks_swap_add_up_alike_and_notice_one_that_has_gone():
    first, *others = on_ranks(3, talk)
    expected = sum(np.random.default_rng(n).standard_normal(1000, np.float32) for n in range(3))
    assert np.allclose(first, expected) and all(np.array_equal(first, own) for own in others)
