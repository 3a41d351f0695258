"""A TCP proxy on loopback that can delay traffic, or swallow it as a dead network does."""

import asyncio
import contextlib
import threading


class Proxy:
    def __init__(self, upstream, round_trip_s=0.0):
        self.upstream, self.round_trip_s, self.is_dropping = upstream, round_trip_s, False
        self.bytes_from_server = 0
        self._loop, self._writers = asyncio.new_event_loop(), set()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._connect, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result(10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self):
        self._server.close()
        for writer in list(self._writers):
            writer.transport.abort()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        if tasks:
            await asyncio.wait(tasks, timeout=2)

    async def _connect(self, reader, writer):
        ends = {writer}
        with contextlib.suppress(OSError):
            self._writers |= ends
            their_reader, their_writer = await asyncio.open_connection(*self.upstream.rsplit(":", 1))
            ends.add(their_writer)
            self._writers |= ends
            await asyncio.gather(self._pump(reader, their_writer, False), self._pump(their_reader, writer, True))
        for end in ends:
            end.close()
        self._writers -= ends

    async def _pump(self, reader, writer, is_from_server):
        due, has_dropped = 0.0, False
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                self.bytes_from_server += len(data) * is_from_server
                # Once bytes are missing, the rest of the connection would be garbage.
                if not (has_dropped := has_dropped or self.is_dropping):
                    due = max(due + 1e-6, self._loop.time() + self.round_trip_s / 2)
                    self._loop.call_at(due, lambda data=data: writer.is_closing() or writer.write(data))
        if not (has_dropped or self.is_dropping):
            self._loop.call_at(due + 1e-6, writer.close)
