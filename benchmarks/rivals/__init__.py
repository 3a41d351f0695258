"""Other ways to step a simulator over a network, each tuned as far as it goes.

They get remote-sim's gRPC and allocator settings, run their simulators inside the server process,
and need not batch their results. Each module is a server when run, and has `clients`.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import uvloop

from benchmarks import workloads
from sim_protocol.transport.addresses import READY_LINE
from sim_protocol.transport.grpc_options import GRPC_OPTIONS, keep_large_buffers

OPTIONS = [*GRPC_OPTIONS, ("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
keep_large_buffers()


class Simulator:
    def __init__(self):
        self.env = getattr(workloads, sys.argv[1])()
        self.env.reset(seed=0)
        self.is_over = False

    def step(self, action):
        """With next-step autoreset, as the vector envs have."""
        if self.is_over:
            observation, info = self.env.reset()
            result = observation, 0.0, False, False, info
        else:
            result = self.env.step(action)
        self.is_over = result[2] or result[3]
        return result


def serve_grpc(service, threaded_methods, async_methods):
    _, _, host, kind = sys.argv

    def listen(server, methods):
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
        print(f"{READY_LINE}{host}:{server.add_insecure_port(f'{host}:0')}", flush=True)
        return server

    async def run():
        server = listen(grpc.aio.server(options=OPTIONS), async_methods)
        await server.start()
        await asyncio.Future()

    if kind == "asyncio":
        uvloop.run(run())
    server = listen(grpc.server(ThreadPoolExecutor(512), options=OPTIONS), threaded_methods)
    server.start()
    server.wait_for_termination()


_loop = uvloop.new_event_loop()


def run(coroutine):
    return _loop.run_until_complete(coroutine)


def together(calls):
    """A stepping function that awaits all the calls at once."""

    async def step():
        return len(await asyncio.gather(*(call() for call in calls)))

    async def step_alone():
        for _ in range(20):  # Spreads the cost of entering the event loop.
            await calls[0]()
        return 20

    return lambda: run(step() if len(calls) > 1 else step_alone())
