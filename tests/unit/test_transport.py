"""The framed socket, on real sockets."""

import contextlib
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sim_protocol.errors import ProtocolError
from sim_protocol.transport.framed_socket import FramedSocket
from sim_server.control import ControlSocket, Kind

sizes = st.lists(st.sampled_from([0, 1, 5, 65_531, 65_536, 300_000]), min_size=1, max_size=5)


def pump(sender, receive, count):
    messages = []
    while len(messages) < count:
        sender.flush()
        with contextlib.suppress(BlockingIOError):
            messages += receive()
    return messages


@given(st.lists(sizes, min_size=1, max_size=4))
def test_messages_arrive_whole_and_in_order(messages):
    ends = socket.socketpair()
    with ends[0], ends[1]:
        sender, receiver = map(FramedSocket, ends)
        sent = [[bytes([at + size % 7]) * size for at, size in enumerate(chunks)] for chunks in messages]
        for chunks in sent:
            sender.send(chunks, sum(map(len, chunks)))
        assert list(map(bytes, pump(sender, receiver.receive, len(sent)))) == list(map(b"".join, sent))
        assert not sender.unsent


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=5), st.integers(1, 7))
def test_it_does_not_matter_how_the_bytes_are_cut(messages, piece):
    data = b"".join(struct.pack("<I", len(message)) + message for message in messages)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        receiver, received = FramedSocket(ours), []
        for start in range(0, len(data), piece):
            theirs.send(data[start : start + piece])
            with contextlib.suppress(BlockingIOError):
                while True:
                    received += receiver.receive()
        assert list(map(bytes, received)) == messages


def test_a_huge_length_is_refused_and_a_cut_message_is_never_given():
    for data, error in ((b"\xff\xff\xff\xff", ProtocolError), (b"\x09\0\0\0half", EOFError)):
        ours, theirs = socket.socketpair()
        with ours, pytest.raises(error):
            with theirs:
                theirs.send(data)
            receiver = FramedSocket(ours)
            while True:
                assert receiver.receive() == []


def test_a_socket_is_handed_over_behind_a_large_message():
    ends, (handed, peer) = socket.socketpair(), socket.socketpair()
    with ends[0], ends[1], peer:
        server, worker = map(ControlSocket, ends)
        server.tell(Kind.REQUEST, bytes(3_000_000))
        server.hand_over(handed, 0)
        first, (kind, body) = pump(server, worker.read, 2)
        with worker.take_over(body) as taken:
            peer.send(b"hello")
            assert (len(first[1]), kind, taken.recv(9), handed.fileno()) == (3_000_000, Kind.CONNECTION, b"hello", -1)
