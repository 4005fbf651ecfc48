"""Parsers take time in proportion to their input, and still give the plain results."""

import re
import unicodedata
from functools import partial

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from embeddings.keys import canonical_id
from recommender.data import values
from recommender.data.frame import fold
from tests.support.growth import assert_linear
from training.ingest.fingerprint import _as_number

# Acute and dot below are out of order; U+0F73 decomposes into two marks; the jamo compose.
MARKS = "\u0301\u0323\u0f73\u0344\u1100\u1161\u00e9a"
PIECES = st.text(f"[]'\"\\,|.:/-+ \n01TeZ{MARKS}", max_size=3)
STARTS = st.sampled_from(["", "a", "1", "['", '["', "[", "1/2/2024 ", "1/2/2024 1:00", "1,000"])
PARSERS = {
    "id": canonical_id,
    "column name": fold,
    "number": values.parse_number,
    "label": values.parse_binary,
    "decimal mark": values.decimal_mark,
    "list": partial(values.parse_list, separator="|"),
    "time": partial(values.parse_time, form="day_first"),
    "time by pattern": partial(values.parse_time, form="%d %m %Y"),
    "time format": values.time_form,
    "bound": values.parse_bound,
    "fingerprint": partial(_as_number, separator="|", form=""),
}


@pytest.mark.parametrize("parser", PARSERS)
@settings(max_examples=60)
@given(STARTS, PIECES, PIECES, PIECES)
@example("['", "\\'", "", "]")
@example('["', '\\"', "\\'", "]")
@example("a", "\u0301", "\u0323", "")
@example("a", "\u0f73", "", "")
@example("1/2/2024 1:00", " ", "", "x")
@example("1/2/2024", " ", "x", "\nx")
def test_time_follows_length(parser, start, first, second, end):
    assert_linear(PARSERS[parser], lambda n: start + first * n + second * n + end, 500)


@given(st.lists(st.tuples(st.text(MARKS, max_size=3), st.integers(1, 60)), max_size=6))
def test_a_long_id_is_still_its_composed_form(runs):
    text = "x" + "".join(piece * count for piece, count in runs)
    assert canonical_id(text) == unicodedata.normalize("NFC", text)


@settings(max_examples=500)
@given(st.text("'\"\\a, \n", max_size=20))
def test_a_loose_list_holds_what_a_search_for_quoted_members_finds(inside):
    text = f"['{inside}\\x]"  # no JSON has this escape
    pairs = re.findall(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""", text)
    expected = [re.sub(r"\\(.)", r"\1", single or double) for single, double in pairs]
    if expected:
        assert values.parse_list(text, "|") == expected
    else:
        with pytest.raises(ValueError, match="is not one"):
            values.parse_list(text, "|")
