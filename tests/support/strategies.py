"""Generated spaces and values."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

keys = st.text(max_size=4) | st.integers(-(2**63), 2**63 - 1)
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
plain_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
    )
    | arrays.arrays(st.sampled_from("?bhilBHLefdD").map(np.dtype), ()).map(lambda array: array[()]),
    lambda items: (
        st.lists(items, max_size=3) | st.lists(items, max_size=3).map(tuple) | st.dictionaries(keys, items, max_size=3)
    ),
    max_leaves=12,
)


@st.composite
def boxes(draw):
    dtype, shape = np.dtype(draw(st.sampled_from("?bhilBHILefd"))), draw(shapes)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    low = draw(st.sampled_from([0, -np.inf] if dtype.kind in "fi" else [0]))
    varied = np.arange(1, 1 + np.prod(shape, dtype=int), dtype=dtype).reshape(shape)
    return spaces.Box(low, draw(st.sampled_from([9, varied, *([np.inf] * (dtype.kind == "f"))])), shape, dtype)


discretes = st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3))
array_spaces = st.one_of(
    boxes(),
    discretes,
    shapes.filter(bool).map(lambda s: spaces.MultiDiscrete(np.full(s, 3), np.int16, start=np.full(s, -1))),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | shapes.filter(bool)),
)


def containers(members):
    pairs = st.lists(st.tuples(st.text("zyxa", max_size=2), members), min_size=1, max_size=3, unique_by=lambda p: p[0])
    return st.builds(spaces.Dict, pairs) | st.builds(spaces.Tuple, st.lists(members, min_size=1, max_size=3))


graph_parts = st.sampled_from([spaces.Box(0, 1, (2,)), spaces.Discrete(3)])
any_spaces = st.recursive(
    array_spaces
    | st.builds(spaces.Text, st.integers(1, 5), charset=st.just("abé"))
    | st.builds(spaces.Graph, graph_parts, st.none() | graph_parts)
    | st.builds(spaces.Sequence, discretes, stack=st.just(True)),
    lambda members: (
        containers(members)
        | st.builds(spaces.Sequence, members)
        | st.builds(spaces.OneOf, st.lists(members, min_size=1, max_size=2))
    ),
    max_leaves=6,
)
