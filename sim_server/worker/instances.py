"""The instances in one worker, and the calls that are made of them."""

from __future__ import annotations

import contextlib
import json
import tempfile
import traceback
from dataclasses import dataclass
from time import monotonic
from typing import Callable, ContextManager, cast

import psutil

from sim_protocol.errors import InvalidValueError, ProtocolError, RemoteSimError
from sim_protocol.limits import PROTOCOL_VERSION
from sim_protocol.spaces import MASK_KEY, Spaces
from sim_protocol.spaces.conform import Conformance
from sim_protocol.transport.shared_rows import RegionWriter, large_row_bytes
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import prune
from sim_protocol.values.rows import Rows, pack_value, unpack_dict, unpack_value
from sim_server.control import Kind
from sim_server.options import Hosting
from sim_server.status_page import CALL_BEGAN, INSTANCE, StatusPage
from sim_server.worker import loading
from sim_server.worker.calls import mask_method, run_call
from sim_server.worker.connections import Connections
from sim_server.worker.global_random import GlobalRandom
from sim_server.worker.private_folder import enter_private_copy
from sim_server.worker.reply_batcher import ReplyBatcher

_MESSAGE_CHARACTERS = 20_000


@dataclass
class _Instance:
    env: loading.Simulator
    spaces: Spaces
    conformance: Conformance
    position: int  # on the status page
    read_mask: Callable[[], object] | None  # set if the client wants masks in the info
    global_random: GlobalRandom | None
    cannot_render: str  # why, if the simulator took no `render_mode`
    was_reset: bool = False


class Instances:
    """Runs requests. A ProtocolError from here means that the client broke a rule."""

    def __init__(self, hosting: Hosting, connections: Connections, page: StatusPage) -> None:
        self._hosting = hosting
        self._connections = connections
        self._page = page
        self._batcher = ReplyBatcher(connections, page)
        self._instances: dict[int, _Instance] = {}
        self._opens = 0
        self._conformances: dict[bytes, Conformance] = {}
        self._out_of_episode: list[int] = []  # positions, until the results that say so have gone

    # From the server

    def open_and_close(self, request: pb.Request) -> None:
        for number in request.closes:
            if number in self._instances:
                self._page.begin_call(number)
                self._close(number)
                self._report(pb.Reply(closed=[number]))
        for opening in request.opens:
            self._page.begin_call(opening.instance)
            self._opens += 1
            try:
                opened = self._open(opening)
            except Exception as error:
                self._give_up(opening.instance, pb.Failure.CANNOT_START, _explain(error))
            else:
                self._report(pb.Reply(opened=[opened]))
            self._batcher.forget_cpu_time()

    def close_all(self) -> None:
        for number in list(self._instances):
            self._close(number)

    def _report(self, reply: pb.Reply) -> None:
        self._page.end_call()
        self._connections.tell(Kind.REPLY, reply.SerializeToString())

    def _give_up(self, number: int, cause: pb.Failure.Cause, message: str) -> None:
        self._report(pb.Reply(failures=[_failure(number, cause, message)], closed=[number]))

    def _close(self, number: int) -> None:
        closing = self._instances.pop(number)
        if region := self._batcher.regions.pop(number, None):
            region.close()
        try:
            getattr(closing.env, "close", lambda: None)()
        except Exception:
            traceback.print_exc()

    def _open(self, opening: pb.Open) -> pb.Opened:
        hosting = self._hosting
        init = {**hosting.init, **unpack_dict(opening.setup.init, "init")}
        global_random = None
        if opening.HasField("global_seed"):
            global_random = GlobalRandom(opening.global_seed, is_packed=hosting.per_process > 1)
        with _generators_of(global_random), loading.noting_sources(self._report_sources):
            factory = loading.Factory(hosting)
            if hosting.private_dirs:
                enter_private_copy(tempfile.gettempdir())
            env, spaces = factory.build(init, opening.setup.render_mode)
        description = self._describe(env, spaces)
        self._instances[opening.instance] = _Instance(
            env,
            spaces,
            # Shared between equal instances, so that their results batch together.
            self._conformances.setdefault(description.spaces.SerializeToString(), Conformance(spaces)),
            position=self._opens - 1,
            read_mask=mask_method(env) if opening.wants_masks and not spaces.multi_agent else None,
            global_random=global_random,
            cannot_render=factory.cannot_render,
        )
        self._batcher.may_compress = opening.accepts_lz4
        region = RegionWriter.open(opening.region) if large_row_bytes(spaces.observation) else None
        if region:
            self._batcher.regions[opening.instance] = region
        return pb.Opened(instance=opening.instance, description=description, maps_region=region is not None)

    def _report_sources(self, checksums: dict[str, int]) -> None:
        self._connections.tell(Kind.SOURCES, json.dumps(checksums).encode())

    def _describe(self, env: loading.Simulator, spaces: Spaces) -> pb.Description:
        is_first = not self._instances  # Reading the memory map is too slow to repeat.
        return pb.Description(
            protocol_version=PROTOCOL_VERSION,
            name=self._hosting.simulator,
            spaces=spaces.pack(),
            takes_any_form=True,
            metadata=pack_value(prune(getattr(env, "metadata", {}), "metadata", {})),
            render_mode=getattr(env, "render_mode", None),
            max_episode_steps=getattr(getattr(env, "spec", None), "max_episode_steps", None),
            recycle_after=self._hosting.recycle_after,
            process_memory_bytes=psutil.Process().memory_full_info().uss if is_first else 0,
            per_process=self._hosting.per_process,
            has_action_masks=mask_method(env) is not None,
        )

    # From the client. A request for an instance that is gone crossed the news of that on its way.

    def answer(self, request: pb.Request) -> None:
        for field, entries in request.ListFields():
            if field.name == "steps":
                for steps in entries[:]:
                    self._step(steps)
            elif field.name == "resets":
                for reset in entries:
                    self._reset(reset)
            elif field.name == "calls":
                for call in entries:
                    self._call(call)
            else:
                raise ProtocolError(f"`{field.name}` belongs on the stream, not on a data connection")
        self._batcher.flush()
        while self._out_of_episode:
            self._page.in_episode[self._out_of_episode.pop()] = False

    def _reset(self, reset: pb.Reset) -> None:
        number = reset.instance
        instance = self._instances.get(number)
        if instance is None:
            return
        began = self._page.begin_call(number)
        self._page.in_episode[instance.position] = True  # Before the look at draining, which the server does last.
        if self._page.is_draining:
            self._close(number)
            self._give_up(number, pb.Failure.LOST, "the server is shutting down")
            return
        instance.was_reset = True
        try:
            seed = reset.seed if reset.HasField("seed") else None
            if instance.global_random and seed is not None:
                instance.global_random.seed(seed)
            with _generators_of(instance.global_random):
                result = loading.reset(instance.env, instance.spaces, seed, _options_of(reset))
            if instance.read_mask:
                result = _with_mask(result, instance.read_mask())
            self._batcher.add_result(number, result, True, began, instance.conformance)
        except Exception as error:
            self._fail(number, error)

    def _step(self, steps: pb.Steps) -> None:
        numbers = steps.instances[:]
        rows = Rows.parse(steps.form, steps.rows, len(numbers))
        if len(numbers) > 1 and len(set(numbers)) < len(numbers):
            raise ProtocolError("an instance that already has a request outstanding was stepped again")
        try:
            actions = rows.values()
        except RemoteSimError as error:
            for number in numbers:
                self._fail(number, error)
            return
        times = self._page.times
        counts = self._page.counts
        add_result = self._batcher.add_result
        for number, action in zip(numbers, actions):
            instance = self._instances.get(number)
            if instance is None:
                continue
            if not instance.was_reset:
                raise ProtocolError(f"instance {number} was stepped before its first reset")
            try:
                if instance.conformance.latest_action is not rows.layout:
                    instance.conformance.check_actions(rows)
                times[CALL_BEGAN] = began = monotonic()
                counts[INSTANCE] = number
                if instance.global_random:
                    with instance.global_random.applied():
                        result = instance.env.step(action)
                else:
                    result = instance.env.step(action)
                if type(result) is not tuple or len(result) != 5:
                    result = loading.as_step_result(result)
                # The flags of several agents are dicts, which count as true here.
                if (result[2] or result[3]) and instance.spaces.ends_episode(result):
                    self._out_of_episode.append(instance.position)
                # An episode that is only truncated needs its last mask too, for the value of that state.
                if instance.read_mask and not result[2]:
                    result = _with_mask(result, instance.read_mask())
                add_result(number, result, False, began, instance.conformance)
            except Exception as error:
                self._fail(number, error)

    def _call(self, call: pb.Call) -> None:
        instance = self._instances.get(call.instance)
        if instance is None:
            return
        self._batcher.flush()
        self._page.begin_call(call.instance)
        try:
            if call.name == "render" and instance.cannot_render:
                raise InvalidValueError(instance.cannot_render)
            value = pack_value(run_call(instance.env, call), call.name)
        except Exception as error:
            self._fail(call.instance, error)
        else:
            self._batcher.add_answer(pb.Answer(instance=call.instance, value=value))

    def _fail(self, number: int, error: Exception) -> None:
        cause = pb.Failure.INVALID if isinstance(error, InvalidValueError) else pb.Failure.RAISED
        failure = _failure(number, cause, _explain(error))
        self._report(pb.Reply(failures=[failure]))  # For the server's log and counts.
        self._batcher.add_failure(failure)


def _failure(number: int, cause: pb.Failure.Cause, message: str) -> pb.Failure:
    message = message[-_MESSAGE_CHARACTERS:].encode(errors="backslashreplace").decode()
    return pb.Failure(instance=number, cause=cause, message=message)


def _generators_of(global_random: GlobalRandom | None) -> ContextManager[None]:
    return global_random.applied() if global_random else contextlib.nullcontext()


def _options_of(reset: pb.Reset) -> dict | None:
    return cast("dict | None", unpack_value(reset.options))  # Anything else is the simulator's to refuse.


def _with_mask(result: tuple, mask: object) -> tuple:
    return (*result[:4], {**(result[4] or {}), MASK_KEY: mask})


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, RemoteSimError) else traceback.format_exc().rstrip()
