"""What runs inside a worker process: its simulators, on the main thread."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import mmap
import os
import signal
import socket
import sys
import tempfile
import traceback
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Callable, ContextManager

import gymnasium
import numpy as np
import psutil

from sim_protocol.errors import InvalidValueError, RemoteSimError
from sim_protocol.lanes import LaneOffer
from sim_protocol.limits import PROTOCOL_VERSION
from sim_protocol.spaces import MASK_KEY, Spaces
from sim_protocol.spaces.conform import Conformance
from sim_protocol.transport.grpc_options import keep_large_buffers
from sim_protocol.transport.shared_rows import Region
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import prune
from sim_protocol.values.rows import Rows, pack_value, unpack_value
from sim_server.channel import SHARED_BYTES, WorkerEnd
from sim_server.janitor import SCRATCH_VARIABLE
from sim_server.options import Hosting
from sim_server.worker import loading
from sim_server.worker.global_random import GlobalRandom
from sim_server.worker.reply_batcher import ReplyBatcher

OUTPUT_FILE = "output.log"


@dataclass
class _Instance:
    env: Any
    conformance: Conformance
    spaces: Spaces
    region: Region | None
    read_mask: Callable[[], object] | None  # set if the client wants masks in the info
    global_random: GlobalRandom | None


def main(hosting: Hosting, connection: socket.socket, shared: Any, folder: str, number: int) -> None:
    gc.freeze()  # A collection would write to every inherited object, and so copy its page.
    _isolate(folder, number)
    memory = None
    if shared is not None:
        with open(shared.detach(), "r+b") as file:
            memory = mmap.mmap(file.fileno(), SHARED_BYTES)
    channel = WorkerEnd(connection, memory)
    outbox = ReplyBatcher(channel)
    worker = _Worker(hosting, channel, outbox)
    try:
        with contextlib.suppress(ConnectionError):
            for request, is_from_lane in channel.requests():
                if request:
                    worker.handle(pb.Request.FromString(request), is_from_lane)
                else:
                    outbox.report()
    finally:
        for instance in list(worker.instances):
            worker.close(instance)


def _isolate(folder: str, number: int) -> None:
    if sys.platform != "win32":
        os.setsid()
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    signal.signal(signal.SIGINT, signal.SIG_IGN if sys.platform == "win32" else signal.SIG_DFL)
    # Unwinds a running step, so that close() can still hand a licence back.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    scratch = os.path.join(folder, "tmp")
    os.mkdir(scratch)
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP", SCRATCH_VARIABLE), scratch))
    os.environ["REMOTE_SIM_INSTANCE"] = str(number)
    tempfile.tempdir = None
    # A file never blocks a talkative simulator, and outlives a crash.
    with open(os.path.join(folder, OUTPUT_FILE), "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.stdout = sys.stderr = open(1, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable()
    np.random.seed()  # Forked workers would otherwise all draw the same numbers.
    keep_large_buffers()


class _Worker:
    def __init__(self, hosting: Hosting, channel: WorkerEnd, outbox: ReplyBatcher) -> None:
        self._hosting, self._channel, self._outbox = hosting, channel, outbox
        self._lane_offer: LaneOffer | None = None
        self._lane_key = ""
        self.instances: dict[int, _Instance] = {}
        self._conformances: dict[bytes, Conformance] = {}

    def handle(self, request: pb.Request, is_from_lane: bool) -> None:
        for steps in request.steps:
            self._step(steps)
        if not is_from_lane:  # Only the server grants and ends instances.
            self._handle_the_rest(request)
        self._outbox.flush()

    def _handle_the_rest(self, request: pb.Request) -> None:
        for instance in request.closes:
            if instance in self.instances:
                self._outbox.flush()
                self.close(instance)
                self._outbox.receipt.gone.append(instance)
        for opening in request.opens:
            self._open(opening)
        for reset in request.resets:
            self._reset(reset)
        for call in request.calls:
            self._call(call)

    def close(self, instance: int) -> None:
        closing = self.instances.pop(instance)
        self._outbox.regions.pop(instance, None)
        if closing.region:
            closing.region.close()
        try:
            getattr(closing.env, "close", lambda: None)()
        except Exception:
            traceback.print_exc()

    def _open(self, opening: pb.Open) -> None:
        self._outbox.flush()
        self._outbox.may_compress = opening.accepts_lz4
        try:
            init = {**self._hosting.init, **(unpack_value(opening.setup.init) or {})}
            global_random = None
            if opening.HasField("global_seed"):
                global_random = GlobalRandom(opening.global_seed, is_packed=self._hosting.per_process > 1)
            with _generators_of(global_random):
                env, spaces = loading.build(self._hosting.simulator, init, opening.setup.render_mode)
            description = self._describe(env, spaces.pack())
            region = None if opening.accepts_lz4 else Region.for_space(spaces.observation)
            if opening.wants_lane and not self._lane_key and hasattr(os, "memfd_create"):
                self._offer_lane()
        except Exception as error:
            self._outbox.add_failure(opening.instance, pb.Failure.CANNOT_START, _explain(error))
            return
        # Shared between equal instances, so that their results batch together.
        conformance = self._conformances.setdefault(description.spaces.SerializeToString(), Conformance(spaces))
        read_mask = _mask_method(env) if opening.wants_masks and not spaces.multi_agent else None
        self.instances[opening.instance] = _Instance(env, conformance, spaces, region, read_mask, global_random)
        self._outbox.reply.opened.add(
            instance=opening.instance,
            description=description,
            region=region.offer if region else None,
            lane=self._lane_key,
        )
        self._outbox.receipt.answered.append(opening.instance)
        self._outbox.forget_cpu_time()

    def _offer_lane(self) -> None:
        with contextlib.suppress(OSError):  # A sandbox may forbid such sockets.
            self._lane_offer = LaneOffer()
            self._lane_key = self._lane_offer.key

    def _describe(self, env: Any, spaces: pb.Spaces) -> pb.Description:
        is_first = not self.instances  # Reading the memory map is too slow to repeat.
        return pb.Description(
            protocol_version=PROTOCOL_VERSION,
            name=self._hosting.simulator,
            spaces=spaces,
            takes_any_form=True,
            metadata=pack_value(prune(getattr(env, "metadata", {}), "metadata", {})),
            render_mode=getattr(env, "render_mode", None),
            max_episode_steps=getattr(getattr(env, "spec", None), "max_episode_steps", None),
            recycle_after=self._hosting.recycle_after,
            process_memory_bytes=psutil.Process().memory_full_info().uss if is_first else 0,
            per_process=self._hosting.per_process,
            has_action_masks=_mask_method(env) is not None,
        )

    def _reset(self, reset: pb.Reset) -> None:
        offer, self._lane_offer = self._lane_offer, None
        if offer and (lane := offer.settle()):
            self._channel.add_lane(lane)
        self._outbox.receipt.in_episode[reset.instance] = True
        instance, began = self.instances[reset.instance], perf_counter()
        if reset.has_region and instance.region:
            self._outbox.regions[reset.instance] = instance.region
        try:
            seed = reset.seed if reset.HasField("seed") else None
            if instance.global_random and seed is not None:
                instance.global_random.seed(seed)
            with _generators_of(instance.global_random):
                outcome = instance.env.reset(seed=seed, options=unpack_value(reset.options))
            observation, info = _expect(outcome, "reset", "observation", "info")
            if instance.read_mask:
                info = _with_mask(info, instance.read_mask())
            nothing = ({}, {}, {}) if instance.spaces.multi_agent else (0.0, False, False)
            self._outbox.add_result(reset.instance, (observation, *nothing, info), True, began, instance.conformance)
        except Exception as error:
            self._fail(reset.instance, error)

    def _step(self, steps: pb.Steps) -> None:
        numbers, outbox = steps.instances[:], self._outbox
        rows = Rows.parse(steps.form, steps.rows, len(numbers))
        try:
            actions = rows.values()
        except RemoteSimError as error:
            for number in numbers:
                self._fail(number, error)
            return
        checked = None
        for number, action in zip(numbers, actions):
            instance = self.instances.get(number)
            if instance is None:  # Its close overtook a step on the lane.
                continue
            try:
                if instance.conformance is not checked:
                    instance.conformance.check_actions(rows)
                    checked = instance.conformance
                began = perf_counter()
                if instance.global_random:
                    with instance.global_random.applied():
                        result = instance.env.step(action)
                else:
                    result = instance.env.step(action)
                if type(result) is not tuple or len(result) != 5:
                    result = _expect(result, "step", "observation", "reward", "terminated", "truncated", "info")
                if instance.spaces.ends_episode(result):
                    outbox.receipt.in_episode[number] = False
                # An episode that is only truncated needs its last mask too, for the value of that state.
                if instance.read_mask and not result[2]:
                    result = (*result[:4], _with_mask(result[4], instance.read_mask()))
                outbox.add_result(number, result, False, began, instance.conformance)
            except Exception as error:
                self._fail(number, error)

    def _call(self, call: pb.Call) -> None:
        self._outbox.flush()
        try:
            value = pack_value(_run_call(self.instances[call.instance].env, call), call.name)
        except Exception as error:
            self._fail(call.instance, error)
        else:
            self._outbox.reply.answers.add(instance=call.instance, value=value)
            self._outbox.receipt.answered.append(call.instance)

    def _fail(self, instance: int, error: Exception) -> None:
        cause = pb.Failure.INVALID if isinstance(error, InvalidValueError) else pb.Failure.RAISED
        self._outbox.add_failure(instance, cause, _explain(error))


def _generators_of(global_random: GlobalRandom | None) -> ContextManager[None]:
    return global_random.applied() if global_random else contextlib.nullcontext()


def _mask_method(env: gymnasium.Env) -> Callable[[], object] | None:
    """The simulator's `action_masks`, under however many wrappers."""
    with contextlib.suppress(AttributeError):
        found = _attribute(env, "action_masks")
        return found if callable(found) else None
    return None


def _with_mask(info: dict[str, object] | None, mask: object) -> dict[str, object]:
    return {**(info or {}), MASK_KEY: mask}


def _attribute(env: gymnasium.Env, name: str) -> object:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def _run_call(env: Any, call: pb.Call) -> Any:
    name = call.name
    if not name.isidentifier() or name.startswith("_") or name in ("reset", "step", "close"):
        raise InvalidValueError(f"{name!r} is not a public attribute that may be called remotely")
    if call.HasField("assign"):
        value = unpack_value(call.assign)
        if hasattr(env, "set_wrapper_attr"):
            env.set_wrapper_attr(name, value)
        else:
            setattr(getattr(env, "unwrapped", env), name, value)
        return None
    found = _attribute(env, name)
    positional, named = unpack_value(call.arguments) or ((), {})
    return found(*positional, **named) if callable(found) else found


def _expect(outcome: Any, method: str, *names: str) -> tuple[Any, ...]:
    is_sequence = isinstance(outcome, (tuple, list))
    if is_sequence and len(outcome) == len(names):
        return tuple(outcome)
    got = f"{len(outcome)} values" if is_sequence else f"a {type(outcome).__name__}"
    raise InvalidValueError(f"{method}() must return ({', '.join(names)}), but returned {got}")


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, RemoteSimError) else traceback.format_exc().rstrip()
