"""Checks what servers and workers send, and passes it to the slots."""

from __future__ import annotations

import copy
import logging
import math

from bridge.connections.data_connection import DataConnection, SocketConnection
from bridge.connections.describing import short_name
from bridge.connections.inbox import Content, Dialled, Disconnected
from bridge.connections.server_connection import ServerConnection
from bridge.connections.server_set import ServerSet
from bridge.pool.regions import Regions
from bridge.pool.state import SlotTable, State
from bridge.pool.timeouts import CallTimeouts, Phase
from sim_protocol import errors
from sim_protocol.log_throttle import ThrottledLog
from sim_protocol.spaces import Spaces
from sim_protocol.spaces.conform import Conformance
from sim_protocol.text import printable
from sim_protocol.transport.reply_blocks import ParsedReply, read_results
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import Buffer
from sim_protocol.values.layout import parse_layout
from sim_protocol.values.rows import Rows, unpack_value

log = logging.getLogger(__name__)

_REFUSED_RETRY_S = 30.0
_MOST_NOTICES = 1000
_RESET = Phase.RESET
_STEP = Phase.STEP
_noticed: set[str] = set()


class Replies:
    """A server that breaks a rule is dropped.

    A worker's end shows twice: its socket ends, and the stream says why. Either may come first, and
    its instances fail only when both have, or after a deadline. So a result that it sent still counts.
    """

    def __init__(
        self, table: SlotTable, servers: ServerSet, timeouts: CallTimeouts, description: pb.Description, spaces: Spaces
    ) -> None:
        self._table = table
        self._servers = servers
        self._timeouts = timeouts
        self._description = description
        self._spaces = spaces
        self.conformance = Conformance(spaces)
        self.regions = Regions(spaces.observation)
        self.quickest_step_s = 0.0
        self._accepted_spaces = {description.spaces.SerializeToString()}
        self._half_ended: dict[SocketConnection, tuple[ServerConnection, float]] = {}  # with the seconds waited
        self._warn = ThrottledLog(log, logging.WARNING, burst=3, period_s=60)

    def read(self, server: ServerConnection, content: Content) -> None:
        """Takes in one item of the inbox."""
        if server.is_closed:
            if isinstance(content, Dialled) and content.connection:
                content.connection.close()
            return
        try:
            if type(content) is ParsedReply:
                reply, blocks = content
                for results, block in zip(reply.results[:], blocks):
                    self._take_results(server, results, block)
                if len(reply.ListFields()) > bool(blocks) + bool(reply.rows) or not blocks:
                    self._take_news(server, reply)
            elif isinstance(content, Dialled):
                connection, waiting = server.finish_dialling(content)
                for instance in waiting:
                    self._finish_opening(server, instance, connection)
            elif isinstance(content, Disconnected):
                self._take_disconnection(server, content)
            elif isinstance(content, Exception):
                self._lose(server, content)
        except errors.RemoteSimError as error:
            self._lose(server, errors.ProtocolError(f"{server.address} is refused: {error}"), _REFUSED_RETRY_S)

    def tick(self, elapsed_s: float) -> None:
        """Gives up on the second sign of a worker's end, once that is overdue."""
        for connection, (server, waited_s) in list(self._half_ended.items()):
            self._half_ended[connection] = server, waited_s + elapsed_s
            if server.is_closed or waited_s > self._servers.settings.heartbeat_timeout_s:
                self._finish(server, connection)

    def _take_results(self, server: ServerConnection, results: pb.Results, block: Buffer) -> None:
        instances = results.instances[:]
        if not instances:
            return
        is_reset = results.reset
        seconds = results.seconds[:] or [0.0]
        usage = self._table.usage
        usage.busy_s += sum(seconds)
        usage.cpu_s += results.cpu_seconds
        usage.has_written |= results.has_written
        if not is_reset:  # It falls at once and rises slowly, so that a straggler counts for little.
            self.quickest_step_s = max(0.0, min(seconds[0], 1.01 * self.quickest_step_s or math.inf))
        self._timeouts.saw(_RESET if is_reset else _STEP, max(seconds))
        if not results.HasField("region_offset"):
            self._take_rows(server, instances, read_results(results, block, len(instances)), is_reset)
            return
        form = results.form
        size = parse_layout(form).size
        for instance in instances:
            slot = server.slots.get(instance)
            if slot and slot.state is not State.CLOSING:
                row = self.regions.read(slot.index, results.region_offset, size)
                self._take_rows(server, [instance], Rows.parse(form, row, 1), is_reset)

    def _take_rows(self, server: ServerConnection, instances: list[int], rows: Rows, is_reset: bool) -> None:
        if rows.layout is not self.conformance.latest_result:
            self.conformance.check_results(rows)
        self._table.on_results(server, instances, rows, is_reset)

    def _take_news(self, server: ServerConnection, reply: pb.Reply) -> None:
        table = self._table
        table.may_place = bool(table.unplaced)
        for opened in reply.opened:
            self._take_opened(server, opened)
        for answer in reply.answers:
            self._timeouts.saw(Phase.CALL, 0.0)
            table.on_answer(server, answer.instance, unpack_value(answer.value))
        for worker in reply.ended_workers:
            if connection := server.on_worker_exit(worker):
                self._half_ended.pop(connection, None)
                if connection.is_open:
                    connection.notice = pb.Reply()
                    self._half_ended[connection] = server, 0.0
        for failure in reply.failures:
            if notice := self._held_notice(server, failure.instance):
                notice.failures.append(failure)
            else:
                self._take_failure(server, failure)
        for instance in reply.closed:
            if notice := self._held_notice(server, instance):
                notice.closed.append(instance)
            else:
                table.on_closed(server, instance)
        for text in reply.notices:
            if text not in _noticed and len(_noticed) < _MOST_NOTICES:
                _noticed.add(text)
                log.warning("%s: %s", server.address, printable(text[:1000]))

    def _take_opened(self, server: ServerConnection, opened: pb.Opened) -> None:
        self._accept(opened.description)
        server.description = copy.copy(opened.description)
        if slot := server.slots.get(opened.instance):
            slot.worker = opened.worker
        connection = server.connection_for(opened) if slot else server.stream
        if connection:
            self._finish_opening(server, opened.instance, connection)

    def _finish_opening(self, server: ServerConnection, instance: int, connection: DataConnection) -> None:
        starting_s = self._table.on_opened(server, instance, connection)
        if starting_s is not None:
            self._timeouts.saw(Phase.START, starting_s)
        if isinstance(connection, SocketConnection) and not connection.is_open:
            self._half_ended.setdefault(connection, (server, 0.0))

    def _accept(self, description: pb.Description) -> None:
        expected = self._description.name
        if expected and description.name and short_name(description.name) != short_name(expected):
            raise errors.ProtocolError(f"it runs {description.name}, but the target's simulator is {expected}")
        key = description.spaces.SerializeToString()
        if key not in self._accepted_spaces:
            theirs = Spaces.unpack(description.spaces)
            if theirs.pack() != self._spaces.pack():
                raise errors.ProtocolError(
                    f"its spaces differ. Expected {self._spaces.observation} and {self._spaces.action}, "
                    f"got {theirs.observation} and {theirs.action}"
                )
            self._accepted_spaces.add(key)

    def _take_failure(self, server: ServerConnection, failure: pb.Failure) -> None:
        kind = errors.ERROR_FOR_CAUSE.get(failure.cause, errors.InstanceLostError)
        verb = "cannot start" if kind is errors.SimulatorStartError else "failed"
        error = kind(f"the simulator on {server.address} {verb}:\n{failure.message}")
        if failure.cause in errors.SURVIVED:
            self._table.on_error(server, failure.instance, error)
        else:
            self._table.on_ended(server, failure.instance, error)

    def _held_notice(self, server: ServerConnection, instance: int) -> pb.Reply | None:
        """Where news of that instance's end waits, if its socket may still hold results."""
        slot = server.slots.get(instance)
        return slot.connection.notice if slot and isinstance(slot.connection, SocketConnection) else None

    def _take_disconnection(self, server: ServerConnection, event: Disconnected) -> None:
        connection = event.connection
        if connection.notice is not None or event.has_timed_out:
            self._finish(server, connection)
        elif connection.worker in server.workers:
            self._half_ended[connection] = server, 0.0

    def _finish(self, server: ServerConnection, connection: SocketConnection) -> None:
        self._half_ended.pop(connection, None)
        server.drop(connection)
        notice = connection.notice
        connection.notice = None
        if notice is not None:
            for failure in notice.failures:
                self._take_failure(server, failure)
            for instance in notice.closed:
                self._table.on_closed(server, instance)
        for slot in list(server.slots.values()):
            if slot.connection is connection:
                error = errors.InstanceLostError(f"the data connection to the worker on {server.address} broke")
                self._table.give_up(slot, error)
        self._table.may_place = bool(self._table.unplaced)

    def _lose(self, server: ServerConnection, problem: Exception, retry_s: float = 0.5) -> None:
        if server.slots:
            self.regions.abandon()
            if isinstance(problem, errors.ProtocolError) or self._servers.claim:
                self._warn(f"lost {len(server.slots)} instances: {problem}")
        self._servers.drop(server, problem, retry_s)
        self._table.on_server_lost(server, problem)
