"""The client's state machine, against a model server that answers, fails and vanishes in any order."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from bridge.connections.server_state import ServerState
from bridge.pool.events import Answer, Cause, Fault, Result
from bridge.pool.state import TRANSITIONS, SlotTable, State
from bridge.pool.timeouts import CallTimeouts, CallWatch, Phase
from bridge.settings import Settings
from sim_protocol import errors
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows

SLOTS = st.integers(0, 2)


class Connection:
    """Stands for a worker's."""


class Machine(RuleBasedStateMachine):
    """Each request carries a serial number, which the model server echoes, so a stale answer shows."""

    @initialize(recycle_after=st.sampled_from([0, 1]))
    def begin(self, recycle_after):
        self.now, self.serial, self.recycle_after = 0.0, 0, recycle_after
        self.table = SlotTable(3, lambda: self.now)
        self.awaited = {}  # by slot: the kind and serial number of its request
        self.new_server()

    def new_server(self):
        self.server, self.connection = ServerState("a:1"), Connection()
        self.server.description = pb.Description(recycle_after=self.recycle_after)
        self.outstanding, self.alive, self.was_reset, self.closing = {}, set(), set(), set()

    def ask(self, index, kind):
        self.serial += 1
        self.awaited[index] = kind, self.serial
        return self.serial

    @rule(index=SLOTS)
    def reset(self, index):
        self.table.request_reset(self.table.slots[index], pb.Reset(seed=self.ask(index, "reset")), 0.0)

    @rule(index=SLOTS)
    def call(self, index):
        if index not in self.awaited:
            self.table.request_call(self.table.slots[index], pb.Call(name=str(self.ask(index, "call"))))

    @rule(index=SLOTS)
    def step(self, index):
        if index not in self.awaited:
            serial = self.ask(index, "step")
            for _, [instance] in self.table.begin_steps([index]).values():
                assert instance in self.was_reset
                self.receive(instance, "step", serial)

    @rule(index=SLOTS)
    def release(self, index):
        self.awaited.pop(index, None)
        self.table.release(self.table.slots[index])

    @rule()
    def place(self):
        self.now += 1
        for slot in list(self.table.unplaced):
            self.table.open(slot, self.server, pb.Open())

    @rule(index=SLOTS)
    def time_out(self, index):
        slot = self.table.slots[index]
        if slot.state not in (State.EMPTY, State.IDLE, State.CLOSING):
            self.table.give_up(slot, errors.SimulatorTimeoutError("hung"), kill=True)

    def receive(self, instance, kind, serial):
        assert instance not in self.outstanding, "an instance has at most one request outstanding"
        assert instance in self.alive - self.closing
        self.outstanding[instance] = kind, serial

    @precondition(lambda self: self.outstanding)
    @rule(data=st.data(), raises=st.sampled_from([False, False, False, True]))
    def answer(self, data, raises):
        instance = data.draw(st.sampled_from(sorted(self.outstanding)))
        kind, serial = self.outstanding.pop(instance)
        if kind == "open":
            self.table.on_opened(self.server, instance, self.connection)
        elif raises:
            self.table.on_error(self.server, instance, errors.SimulatorError(str(serial)))
        elif kind == "call":
            self.table.on_answer(self.server, instance, serial)
        else:
            self.table.on_results(self.server, [instance], Rows.of(serial), kind == "reset")

    @precondition(lambda self: self.alive)
    @rule(data=st.data(), kind=st.sampled_from([errors.SimulatorCrashError, errors.InstanceLostError]))
    def end_instance(self, data, kind):
        instance = data.draw(st.sampled_from(sorted(self.alive)))
        self.outstanding.pop(instance, None)
        self.closing.add(instance)
        self.table.on_ended(self.server, instance, kind("ended"))

    @precondition(lambda self: self.closing)
    @rule(data=st.data())
    def free(self, data):
        instance = data.draw(st.sampled_from(sorted(self.closing)))
        self.outstanding.pop(instance, None)
        self.closing.remove(instance)
        self.alive.remove(instance)
        self.table.on_closed(self.server, instance)

    @rule()
    def lose_server(self):
        self.table.on_server_lost(self.server, OSError("gone"))
        self.new_server()

    @invariant()
    def deliver_and_check(self):
        table = self.table
        for request in [*table.to_servers.pop(self.server, []), *table.to_workers.pop(self.connection, [])]:
            for opening in request.opens:
                self.alive.add(opening.instance)
                self.receive(opening.instance, "open", 0)
            for reset in request.resets:
                self.was_reset.add(reset.instance)
                self.receive(reset.instance, "reset", reset.seed)
            for call in request.calls:
                self.receive(call.instance, "call", int(call.name))
            self.closing |= {*request.closes, *request.kills}
        while table.events:
            event = table.events.pop(0)
            kind, serial = self.awaited.pop(event.slot)  # Exactly one event for each request.
            if isinstance(event, Result):
                assert (event.value(), event.is_reset) == (serial, kind == "reset")
            elif isinstance(event, Answer):
                assert (event.value, kind) == (serial, "call")
        assert table.held == len(self.server.slots) == sum(slot.state is not State.EMPTY for slot in table.slots)
        assert set(self.server.slots) == self.alive, "a slot holds an instance until the server has freed it"
        for index in self.awaited:
            slot = table.slots[index]
            is_under_way = slot.instance in self.outstanding or slot.instance in self.closing
            assert slot in table.unplaced or (slot.server and is_under_way), "no request is forgotten"
            assert slot.state is State.STEPPING or slot.pending_request is not None

    def teardown(self):
        assert all(slot.state in TRANSITIONS for slot in getattr(self, "table", SlotTable(0, float)).slots)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=300, stateful_step_count=60)


def stepping(heartbeat=None, per_process=1, **config):
    """Two slots in a step, and a function that lets time pass while the pool is polled."""
    clock = [0.0]
    table, server = SlotTable(2, lambda: clock[0]), ServerState("a:1")
    server.description, server.heartbeat = pb.Description(per_process=per_process), heartbeat or pb.Heartbeat()
    for slot in table.slots:
        table.request_reset(slot, pb.Reset(), 0.0)
        table.open(slot, server, pb.Open())
        table.on_opened(server, slot.instance, Connection())
        table.on_results(server, [slot.instance], Rows.of(0), True)
    table.events.clear()
    table.begin_steps([0, 1])
    timeouts = CallTimeouts(Settings.parse("a:1", **config))
    watch = CallWatch(table, timeouts)

    def wait(seconds, polled_s=None):
        clock[0] += seconds
        watch.tick(clock[0], seconds if polled_s is None else polled_s)
        return {event.slot: event for event in table.events}

    return timeouts, wait


def test_time_in_which_the_pool_was_not_polled_stops_no_call():
    _, wait = stepping(step_timeout_s=5)
    assert wait(600, polled_s=0.5) == wait(4) == {}
    assert list(wait(1)) == [0, 1]


@pytest.mark.parametrize(("tracks_calls", "stopped", "cause"), [(True, [1], Cause.OWN), (False, [0, 1], Cause.SHARED)])
def test_in_a_packed_process_only_the_running_call_is_timed(tracks_calls, stopped, cause):
    _, wait = stepping(pb.Heartbeat(tracks_calls=tracks_calls, running_seconds={2: 6}), 2, step_timeout_s=5)
    faults = wait(100)
    assert (list(faults), type(faults[1]), faults[1].cause) == (stopped, Fault, cause)


def test_silence_stops_a_call_only_once_one_of_its_kind_has_finished():
    timeouts, wait = stepping(pb.Heartbeat(idle_seconds={1: 400}))
    timeouts.saw(Phase.RESET, 0.0)
    assert wait(400) == {}
    timeouts.saw(Phase.STEP, 0.0)
    assert "hung" in str(wait(1)[0].error)
    assert "max_call_s" in str(wait(3600)[1].error)
