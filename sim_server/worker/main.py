"""A worker process from start to end. Its simulators run on its main thread."""

from __future__ import annotations

import contextlib
import os
import socket
import sys

from google.protobuf.message import DecodeError

from sim_protocol.errors import ProtocolError
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server import platform
from sim_server.control import Kind
from sim_server.status_page import StatusPage
from sim_server.worker import surroundings
from sim_server.worker.connections import Connections, ServerGoneError
from sim_server.worker.instances import Instances


def run_worker(control: socket.socket, page: StatusPage, folder: str, number: int) -> None:
    """Serves requests until the server hangs up, and then closes the simulators."""
    pid = os.getpid()
    connections = Connections(control)
    platform.after_fork_in_child(connections.close)
    with contextlib.suppress(ServerGoneError):
        options = connections.await_options()
        surroundings.prepare(options, page, folder, number)
        instances = Instances(options.hosting, connections, page)
        try:
            _serve(connections, instances)
        finally:
            if os.getpid() == pid:  # Otherwise this is a child that the simulator forked.
                page.begin_exit()
                instances.close_all()
                surroundings.skip_idle_threads_at_exit()


def _serve(connections: Connections, instances: Instances) -> None:
    while True:
        try:
            for message, is_from_server in connections.wait():
                request = pb.Request.FromString(message)
                if is_from_server:
                    instances.open_and_close(request)
                else:
                    instances.answer(request)
        except (ProtocolError, DecodeError, UnicodeError) as error:
            connections.drop_data()
            rule = str(error) if isinstance(error, ProtocolError) else f"a request is unreadable: {error}"
            connections.tell(Kind.VIOLATION, rule.encode(errors="replace"))


def _run_as_new_python(page_name: str, folder: str, number: str) -> None:
    control = platform.open_shared_socket(sys.stdin.buffer.read())
    descriptor = platform.open_shared_file(page_name)
    page = StatusPage(descriptor)
    os.close(descriptor)
    run_worker(control, page, folder, int(number))


if __name__ == "__main__":
    _run_as_new_python(*sys.argv[1:])
