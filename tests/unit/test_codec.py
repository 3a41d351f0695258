import collections
import contextlib
import datetime
import enum
import pathlib
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sim_protocol import errors
from sim_protocol.errors import InvalidValueError, ProtocolError
from sim_protocol.limits import MAX_DEPTH
from sim_protocol.spaces import pack_space, unpack_space
from sim_protocol.spaces.conform import check, own_form
from sim_protocol.transport import reply_blocks
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import prune
from sim_protocol.values.rows import Rows, pack_value, unpack_value
from tests.support.helpers import assert_identical
from tests.support.strategies import any_spaces, plain_values


def round_trip(value):
    return unpack_value(pb.Value.FromString(pack_value(value).SerializeToString()))


@settings(max_examples=300)
@given(plain_values)
def test_values_keep_their_types(value):
    assert_identical(round_trip(value), value)


@given(any_spaces)
def test_spaces_and_their_samples_survive(space):
    copy = unpack_space(pb.Space.FromString(pack_space(space).SerializeToString()))
    assert copy == space
    assert repr(copy) == repr(space)  # Equality ignores key order.
    space.seed(0)
    sample = space.sample()
    check(copy, sample, "sample")
    assert_identical(round_trip(sample), sample)


def test_an_integer_box_stays_unbounded():
    copy = unpack_space(pack_space(spaces.Box(-np.inf, 5, (2,), np.int32)))
    assert (copy.is_bounded("below"), copy.is_bounded("above")) == (False, True)


def test_received_arrays_are_writable_and_their_own():
    first, second = round_trip([np.arange(6).reshape(2, 3).T[::2], np.zeros(100_000)])
    assert first.tolist() == [[0, 3], [2, 5]]
    assert all(array.flags.writeable and array.flags.owndata for array in (first, second))


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (enum.IntEnum("Gear", "LOW")(1), 1),
        (enum.Enum("Mode", {"A": object()}).A, "A"),
        (collections.namedtuple("Point", "x y")(1, 2), (1, 2)),
        (collections.OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
        ({(0, 1): 2, np.int64(3): 4}, {"(0, 1)": 2, 3: 4}),
        ({3, 1}, [1, 3]),
        (pathlib.PurePosixPath("/a"), "/a"),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (np.array([1, "a"], object), [1, "a"]),
        (np.zeros(1, [("x", "i4")]), {"x": np.zeros(1, "i4")}),
        (np.str_(""), ""),
    ],
)
def test_what_has_a_plain_form_is_converted(value, plain):
    assert_identical(round_trip(value), plain)


def test_the_rest_is_named_by_key():
    info = {"ok": 1, "deep": {"solver": object(), "ok": 2}}
    info["loop"] = info
    dropped = {}
    assert prune(info, "info", dropped) == {"ok": 1, "deep": {"ok": 2}}
    assert list(dropped) == ["info['deep']['solver']", "info['loop']"]
    with pytest.raises(InvalidValueError, match=r"init\['solver'\] cannot be sent: object has no plain form"):
        pack_value({"solver": object()}, "init")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"arm": {"angle": np.zeros(4)}}, r'observation\["arm"\]\["angle"\]: expected shape \(3,\), got \(4,\)'),
        ({"arm": {}}, r'observation\["arm"\]\["angle"\]: missing'),
        ({"arm": {"angle": [[1], [1, 2]]}}, "uneven"),
        ({"arm": {"angle": None}}, "expected numbers, got NoneType"),
        ({"arm": 3}, r'observation\["arm"\]: expected a dict, got int'),
    ],
)
def test_errors_give_the_path_to_the_leaf(value, message):
    with pytest.raises(InvalidValueError, match=message):
        check(spaces.Dict(arm=spaces.Dict(angle=spaces.Box(0, 1, (3,)))), value, "observation")


def test_casting_never_changes_an_integer():
    assert_identical(own_form(spaces.Discrete(3), 2.0, "action"), np.int64(2))
    with pytest.raises(InvalidValueError, match=r"1\.5 does not fit int64"):
        own_form(spaces.Discrete(3), 1.5, "action")


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def test_nesting_has_a_limit():
    assert round_trip(nested(MAX_DEPTH)) == nested(MAX_DEPTH)
    with pytest.raises(InvalidValueError, match="nests more than 32"):
        pack_value(nested(10_000))
    space = spaces.Discrete(2)
    for _ in range(MAX_DEPTH - 2):
        space = spaces.Tuple([space])
    reply = pb.Reply(opened=[pb.Opened(description=pb.Description(spaces=pb.Spaces(action=pack_space(space))))])
    assert unpack_space(pb.Reply.FromString(reply.SerializeToString()).opened[0].description.spaces.action) == space


@pytest.mark.parametrize(
    ("form", "data", "count"),
    [
        (pb.Form(kind=pb.Form.ARRAY, dtype="<f4", shape=[3]), b"\0" * 11, 1),
        (pb.Form(kind=pb.Form.ARRAY, dtype="|O8", shape=[1]), b"\0" * 8, 1),
        (pb.Form(kind=pb.Form.ARRAY, dtype="<f4", shape=[0, 2**31, 2**31]), b"", 1),
        (pb.Form(kind=pb.Form.DICT, items=[pb.Form()]), b"", 1),
        (pb.Form(kind=pb.Form.LIST, items=[pb.Form()] * 10_000), b"", 10_000),
        (pb.Form(kind=pb.Form.STRING, length=1), b"\xff", 1),
    ],
)
def test_malformed_rows_are_refused(form, data, count):
    with pytest.raises(ProtocolError):
        Rows.parse(form.SerializeToString(), data, count).values()


def test_a_short_message_cannot_describe_a_huge_space():
    box = pb.Space(box=pb.Space.Box(dtype="<f8", shape=[50_000_000], low=b"\0" * 8, high=b"\0" * 8))
    with pytest.raises(ProtocolError, match="elements"):
        unpack_space(pb.Space(tuple=pb.Space.Group(spaces=[box] * 100)))


def mutate(data, edits):
    mutated = bytearray(data)
    for position, byte in edits if data else ():
        mutated[position % len(data)] = byte
    return bytes(mutated)


edits = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=3)


@settings(max_examples=600)
@given(plain_values, edits, edits)
def test_fuzzed_values_decode_or_raise_a_protocol_error(value, form_edits, row_edits):
    packed = pack_value(value)
    with contextlib.suppress(ProtocolError):
        decoded = unpack_value(pb.Value(form=mutate(packed.form, form_edits), row=mutate(packed.row, row_edits)))
        assert_identical(round_trip(decoded), decoded)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(any_spaces, edits)
def test_fuzzed_spaces_decode_or_raise_a_protocol_error(space, changes):
    from google.protobuf.message import DecodeError

    with contextlib.suppress(ProtocolError, DecodeError):
        decoded = unpack_space(pb.Space.FromString(mutate(pack_space(space).SerializeToString(), changes)))
        assert isinstance(decoded, spaces.Space)


@given(st.lists(st.sampled_from([0, 3, 200, 70_000]), min_size=1, max_size=4), st.just([]) | edits)
def test_hand_framing_agrees_with_protobuf(sizes, changes):
    parts = [
        reply_blocks.block_header(n) + b"r" * n + pb.Reply(results=[pb.Results()], closed=[n]).SerializeToString()
        for n in sizes
    ]
    data = mutate(b"".join(parts), [(position % 8, byte) for position, byte in changes])
    try:
        reply, blocks = reply_blocks.parse_reply(data)
    except ProtocolError:
        assert changes
    else:
        expected = pb.Reply.FromString(data)
        assert ([bytes(block) for block in blocks], reply.closed) == (list(expected.rows), expected.closed)


def test_every_error_crosses_processes():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]
    for kind in kinds:
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert (type(copy), str(copy), isinstance(copy, errors.RemoteSimError)) == (kind, "why", True)
