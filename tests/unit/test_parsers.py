"""The fuzzer's targets, on valid inputs with a few bytes changed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzz import PARSERS, feed, valid_inputs
from tests.unit.test_codec import edits, mutate


@pytest.mark.parametrize("parser", PARSERS)
def test_a_parser_takes_what_is_valid_and_refuses_the_rest_with_a_protocol_error(parser):
    for data in valid_inputs(parser):
        PARSERS[parser](data)

    @given(st.sampled_from(valid_inputs(parser)), edits, st.integers(0, 500))
    def spoil(data, changes, length):
        feed(parser, mutate(data, changes)[:length])

    spoil()
