"""Malformed and excessive messages, in both directions, and gRPC's own traps."""

import contextlib
import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from benchmarks.proxy import Proxy
from bridge import InstanceLostError, InvalidValueError, ProtocolError, RemoteSimEnv, RemoteSimVectorEnv
from sim_protocol.limits import MAX_INSTANCES, MAX_MESSAGE_BYTES, MAX_STREAMS
from sim_protocol.spaces import Spaces
from sim_protocol.transport import reply_blocks
from sim_protocol.transport.grpc_options import SERVICE
from sim_protocol.transport.shared_rows import RegionWriter
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows
from tests.integration.test_server import health
from tests.support.helpers import channel, cli

ACTION = Rows.of(1)
OPEN, RESET = pb.Request(opens=[pb.Open(instance=1)]), pb.Request(resets=[pb.Reset(instance=1)])


def step(instances=(1,), form=ACTION.layout.form, rows=ACTION.data):
    return pb.Request(steps=[pb.Steps(instances=instances, form=form, rows=rows)])


def too_deep():
    form = pb.Form()
    for _ in range(40):
        form = pb.Form(kind=pb.Form.LIST, items=[form])
    return form.SerializeToString()


class RawStream:
    def __init__(self, opened):
        self._requests = queue.SimpleQueue()
        self.call = opened.stream_stream(f"/{SERVICE}/Run")(iter(self._requests.get, None), timeout=60)

    def send(self, request):
        self._requests.put(request if isinstance(request, bytes) else request.SerializeToString())

    def ask(self, request):
        self.send(request)
        for data in self.call:
            reply = pb.Reply.FromString(data)
            reply.ClearField("heartbeat")
            if reply.ByteSize():
                return reply

    def close(self):
        self.call.cancel()
        self._requests.put(None)


@pytest.fixture
def raw(cleanup, closing):
    unlimited = ("grpc.max_receive_message_length", -1)
    return lambda address, *options: closing(RawStream(cleanup.enter_context(channel(address, unlimited, *options))))


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([b"\xff\xff\xff"], "unreadable"),
        ([step()], "never opened on this stream"),  # The bystander's instance has that number.
        ([OPEN, step()], "before its first reset"),
        ([OPEN, OPEN], "must rise"),
        ([OPEN, RESET, step(rows=b"123")], "take 8 bytes, but 3 came"),
        ([OPEN, RESET, step((1, 1), rows=ACTION.data * 2)], "already has a request outstanding"),
        ([OPEN, RESET, step(form=too_deep(), rows=b"")], "nests over 32"),
        ([pb.Request(opens=[pb.Open(instance=i) for i in range(MAX_INSTANCES + 1)])], "at most 16,384"),
    ],
)
def test_a_bad_request_ends_only_its_own_stream(requests, message, puppet_server, raw, closing):
    bystander, stream = closing(RemoteSimEnv(puppet_server.address)), raw(puppet_server.address)
    bystander.reset()
    with pytest.raises(grpc.RpcError) as caught:
        for request in requests:
            stream.ask(request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in caught.value.details()
    assert bystander.step(0)[0][1] == 1 / 30


def test_a_bad_value_fails_only_its_own_call(puppet_server, raw):
    stream, wrong = raw(puppet_server.address), Rows.of([1, 2])
    stream.ask(OPEN)
    bad_reset = pb.Request(resets=[pb.Reset(instance=1, options=pb.Value(form=b"\xff"))])
    assert "bad form" in stream.ask(bad_reset).failures[0].message
    stream.ask(RESET)
    assert "action: expected shape ()" in stream.ask(step(form=wrong.layout.form, rows=wrong.data)).failures[0].message
    assert stream.ask(step()).results


def test_oversized_messages_are_refused_on_both_sides(puppet_server, raw, closing):
    with pytest.raises(grpc.RpcError) as caught:
        raw(puppet_server.address).ask(bytes(MAX_MESSAGE_BYTES + 1))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    env = closing(RemoteSimEnv(puppet_server.address))
    with pytest.raises(InvalidValueError, match="the limit is"):
        env.reset(options={"mesh": np.zeros(MAX_MESSAGE_BYTES, np.uint8)})
    assert env.reset(options={"mesh": np.ones(40 << 20, np.uint8)})[1]["options"]["mesh"].all()


def test_streams_are_limited_and_health_checks_do_not_queue(serve, cleanup, closing):
    server = serve("CartPole-v1", "--insecure")
    opened = cleanup.enter_context(channel(server.address))
    streams = [closing(RawStream(opened)) for _ in range(MAX_STREAMS)]
    for stream in streams:
        next(stream.call)
    with pytest.raises(grpc.RpcError, match="limit of 512 streams"):
        next(closing(RawStream(opened)).call)
    assert health(server.address)


def test_a_client_that_stops_reading_cannot_grow_the_server(serve, raw):
    server = serve("tests.sims:Camera", "--insecure")
    stream, process = raw(server.address), psutil.Process(server.process.pid)
    stream.ask(OPEN)
    stream.ask(RESET)
    before = process.memory_info().rss
    for _ in range(100):  # 600 MB of frames, were they all made.
        stream.send(step())
        time.sleep(0.03)
    assert process.memory_info().rss - before < 100e6


@pytest.mark.parametrize(("path", "low", "high"), [("this machine", 37e6, 38e6), ("network", 1e4, 1e6)])
def test_1080p_frames_are_compressed_only_for_a_network(path, low, high, serve, closing, cleanup, monkeypatch):
    proxy = cleanup.enter_context(Proxy(serve("tests.sims:Camera", "--insecure").address))
    monkeypatch.setattr("bridge.connections.server_connection.is_loopback", lambda host: path != "network")
    env = closing(RemoteSimVectorEnv(proxy.address, num_envs=2))
    frames = [env.reset()[0], env.step([0, 0])[0], env.step([0, 0])[0]]
    assert [np.unique(frame[:, ::99]).tolist() for frame in frames] == [[0], [1], [2]]
    assert low < proxy.bytes_from_server < high


def test_a_client_cannot_have_any_other_file_mapped(tmp_path):
    (tmp_path / "secret").write_text("private")
    with (tmp_path / "secret").open() as file:
        paths = (str(tmp_path / "secret"), f"/proc/{os.getpid()}/fd/{file.fileno()}")
        assert [RegionWriter.open(pb.Region(path=path, half_bytes=2)) for path in paths] == [None, None]


def test_a_client_with_keepalive_pings_may_wait_on_a_long_call(serve, raw):
    pings = ("grpc.keepalive_time_ms", 200), ("grpc.http2.max_pings_without_data", 0)
    stream = raw(serve("tests.sims:Counter", "--init=reset_s=3", "--insecure").address, *pings)
    stream.ask(OPEN)
    assert stream.ask(RESET).results


def test_a_proxy_in_the_environment_is_ignored(puppet_server, closing, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    assert closing(RemoteSimEnv(puppet_server.address)).reset()[0].shape == (4,)


class WrongServer:
    """A small server with one flaw."""

    def __init__(self, flaw):
        self.flaw, self.used = flaw, 0
        self._server = grpc.server(ThreadPoolExecutor(8))
        methods = {
            "Describe": grpc.unary_unary_rpc_method_handler(lambda *_: self.describe().SerializeToString()),
            "Run": grpc.stream_stream_rpc_method_handler(self.run, pb.Request.FromString, pb.Reply.SerializeToString),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self._server.stop(0)

    def describe(self):
        both = Spaces(spaces.Box(0, 1, (2,)), spaces.Discrete(2)).pack()
        return pb.Description(protocol_version=2 if self.flaw == "version" else 1, spaces=both)

    def run(self, requests, context):
        replies, held = queue.SimpleQueue(), set()

        def read():
            with contextlib.suppress(grpc.RpcError):
                for request in requests:
                    if self.flaw == "closes-first" and request.steps and request.steps[0].instances[0] not in held:
                        replies.put(pb.Reply(closed=held))
                        replies.put(None)
                    else:
                        replies.put(self.answer(request, held))

        ThreadPoolExecutor(1).submit(read)
        yield self.beat(held)
        while context.is_active():
            try:
                if (reply := replies.get(timeout=0.3)) is None:
                    context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no such instance")
                yield reply
            except queue.Empty:
                if self.flaw != "silent":
                    yield self.beat(held)

    def beat(self, held):
        return pb.Reply(heartbeat=pb.Heartbeat(load=pb.Load(capacity=99, used=self.used), held=len(held)))

    def answer(self, request, held):
        reply = pb.Reply(closed=request.closes)
        for opening in request.opens:
            held.add(opening.instance)
            self.used += 1
            reply.opened.add(instance=opening.instance, description=self.describe())
        for asked in [*request.resets, *request.steps]:
            is_reset = isinstance(asked, pb.Reset)
            flaw = None if is_reset else self.flaw
            rows = Rows.of((np.zeros(3 if flaw == "shape" else 2, np.float32), 0.0, False, False, {}))
            instances = [asked.instance] if is_reset else [77] if flaw == "stranger" else asked.instances
            reply.results.add(
                instances=instances, form=rows.layout.form, reset=is_reset or flaw == "kind", lz4=flaw == "bomb"
            )
            reply.rows.append(
                {"short": rows.data[:-1], "bomb": reply_blocks.compress(bytes(10**7))}.get(flaw, rows.data)
            )
        return reply


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("shape", r"expected shape \(2,\), got \(3,\)"),
        ("short", "bytes, but 17 came"),
        ("stranger", "never opened"),
        ("kind", "not asked for"),
        ("bomb", "compressed block"),
    ],
)
def test_the_client_distrusts_replies(flaw, message, closing):
    env = closing(RemoteSimEnv(closing(WrongServer(flaw)).address))
    env.reset()
    with pytest.raises(InstanceLostError, match=message):
        env.step(0)


def test_another_protocol_version_is_named(closing):
    with pytest.raises(ProtocolError, match="speaks protocol version 2"):
        RemoteSimEnv(closing(WrongServer("version")).address)


def test_check_finds_a_server_that_breaks_the_protocol(closing):
    done = cli("check", closing(WrongServer("silent")).address, "--steps=3", "--env=start_timeout_s=3")
    failed = {line.split(":")[0][6:] for line in done.stdout.splitlines() if line.startswith("FAIL")}
    assert failed == {"heartbeats", "step before reset", "wrong size", "unknown instance", "freed with the stream"}
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("target", "failure"),
    [
        ("Counter", None),
        ("Relay", None),
        ("Unseeded", "seeding: the same seed and actions gave another result at step 0. Seed every generator"),
        ("OutOfBounds", "values: observation[0] is 0.51"),
        ("SharesState?per_process=2", "independence: running a second instance changed"),
    ],
)
def test_check_finds_a_simulator_that_breaks_the_rules(target, failure):
    done = cli("check", f"local://tests.sims:{target}")
    failed = [line[6:] for line in done.stdout.splitlines() if line.startswith("FAIL")]
    assert (done.returncode, [line[: len(failure or line)] for line in failed]) == (
        (1, [failure]) if failure else (0, [])
    )


def test_check_lets_a_server_close_instances_before_it_refuses(closing):
    done = cli("check", closing(WrongServer("closes-first")).address, "--steps=3", "--env=start_timeout_s=3")
    assert "ok    unknown instance: refused" in done.stdout
