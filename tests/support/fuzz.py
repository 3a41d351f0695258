"""Feeds bytes to each parser of what a peer sends. Only a ProtocolError may come of it.

With `pip install atheris`, `python -m tests.support.fuzz PARSER -max_total_time=60` searches for
inputs that break this. Keep any that it finds in `tests/unit/test_parsers.py`.
"""

import contextlib
import functools
import socket
import sys
import tempfile
import warnings
from pathlib import Path

importing = contextlib.nullcontext()
if __name__ == "__main__":
    import atheris

    importing = atheris.instrument_imports(["sim_protocol", "sim_server"])

with importing:
    import numpy as np
    from google.protobuf.message import DecodeError
    from gymnasium import spaces

    from sim_protocol.errors import ProtocolError
    from sim_protocol.spaces import pack_space, unpack_space
    from sim_protocol.transport import reply_blocks
    from sim_protocol.transport.framed_socket import FramedSocket
    from sim_protocol.v1 import simulator_pb2 as pb
    from sim_protocol.values.layout import parse_layout
    from sim_protocol.values.rows import Rows
    from sim_server.server.data_port import DataPort

_LARGEST_ROW = 1 << 16


def form(data):
    size = parse_layout(data).size
    if size < _LARGEST_ROW:
        for count in (1, 2):
            Rows.parse(data, ((data or b"\0") * (2 * size))[: size * count], count).values()


def space(data):
    with contextlib.suppress(DecodeError):
        message = pb.Space.FromString(data)
        found = unpack_space(message)
        assert isinstance(found, spaces.Space)
        pack_space(found)


def frame(data):
    ours, theirs = socket.socketpair()
    with ours, contextlib.suppress(EOFError):
        with theirs:
            theirs.sendall(data[:_LARGEST_ROW])
        framed = FramedSocket(ours)
        while True:
            for message in framed.receive():
                reply_blocks._lift_blocks(message)
                reply, blocks = reply_blocks.parse_reply(message)
                for results, block in zip(reply.results, blocks):
                    if parse_layout(results.form).size < _LARGEST_ROW:
                        reply_blocks.read_results(results, block, len(results.instances)).values()


@functools.lru_cache(maxsize=None)
def _data_port():
    port, admitted = DataPort("127.0.0.1", 0), []
    port.issue(admitted.append)
    return port.port, admitted


def ticket(data):
    port, admitted = _data_port()
    with socket.create_connection(("127.0.0.1", port), 10) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(data)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        assert connection.recv(100) == b""
    assert not admitted


PARSERS = {"form": form, "space": space, "frame": frame, "ticket": ticket}


def feed(parser, data):
    with contextlib.suppress(ProtocolError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        PARSERS[parser](data)


def valid_inputs(parser):
    value = (
        np.zeros((2, 3), "f4"),
        1.0,
        True,
        {"a": [1] * 20, 3: "x", "t": np.datetime64(1, "s")},
        np.array(["u"]),
        2**70,
    )
    rows, box = Rows.of(value), spaces.Box(-np.inf, 5, (2,), np.int32)
    kinds = [box, spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Text(3)]
    kinds += [spaces.Sequence(box), spaces.Graph(box, box), spaces.OneOf(kinds[:2]), spaces.Dict(a=spaces.Tuple([box]))]
    reply = pb.Reply(rows=[rows.data], results=[pb.Results(instances=[1], form=rows.layout.form)]).SerializeToString()
    return {
        "form": [rows.layout.form],
        "space": [pack_space(kind).SerializeToString() for kind in kinds],
        "frame": [len(reply).to_bytes(4, "little") + reply],
        "ticket": [bytes(16)],
    }[parser]


if __name__ == "__main__":
    name = sys.argv.pop(1)
    with tempfile.TemporaryDirectory() as corpus:
        for number, start in enumerate(valid_inputs(name)):
            Path(corpus, str(number)).write_bytes(start)
        atheris.Setup([*sys.argv, corpus], functools.partial(feed, name))
        atheris.Fuzz()
