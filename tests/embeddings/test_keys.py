import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from embeddings.keys import MISSING_KEY, canonical_id, id_key, keys_of, mix


@pytest.mark.parametrize("value", [7, "7", 7.0, "7.0", " 7 ", "7.00"])
def test_spellings_of_one_integer_are_one_id(value):
    assert canonical_id(value) == "7"


@pytest.mark.parametrize("text", ["007", "1e3", "NA", str(2**53 + 1), "7.5", "07.0", "-1"])
def test_other_text_stays(text):
    assert canonical_id(text) == text


def test_blanks_are_missing():
    assert {id_key(value) for value in (None, "", "  ", float("nan"))} == {MISSING_KEY}


def test_key_is_xxh3_of_the_composed_form():
    assert id_key("e\u0301") % 2**64 == xxhash.xxh3_64_intdigest("\u00e9".encode())


def test_mix_is_splitmix64():
    assert mix(np.zeros(1, np.int64))[0] == 0xE220A8397B1DCDAF


@given(st.lists(st.integers()) | st.lists(st.text("07.-a é\t\x1f", max_size=4)), st.integers(1, 10))
def test_many_keys_at_once_are_the_keys_of_each(values, copies):
    assert keys_of(values * copies).tolist() == [id_key(value) for value in values * copies]
