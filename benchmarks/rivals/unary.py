"""One unary gRPC call a step. It sends pickle, which is quicker than any protobuf message."""

import collections
import functools
import pickle

import grpc

from benchmarks.rivals import OPTIONS, Simulator, run, serve_grpc, together

SERVER_KINDS = ("threads", "asyncio")
CODEC = (functools.partial(pickle.dumps, protocol=5), pickle.loads)


def clients(addresses, count, action, cleanup):
    channels = [cleanup.enter_context(grpc.insecure_channel(address, OPTIONS)) for address in addresses]
    stubs = [channel.unary_unary("/unary/Step", *CODEC) for channel in channels]

    def blocking():
        if count == 1:
            return bool(stubs[0]((0, action)))
        return len([call.result() for call in [stubs[i % len(stubs)].future((i, action)) for i in range(count)]])

    async def connect():
        return [grpc.aio.insecure_channel(address, OPTIONS) for address in addresses]

    async_channels = run(connect())
    cleanup.callback(lambda: [run(channel.close()) for channel in async_channels])
    async_stubs = [channel.unary_unary("/unary/Step", *CODEC) for channel in async_channels]
    calls = [functools.partial(async_stubs[i % len(stubs)], (i, action)) for i in range(count)]
    return {"blocking": blocking, "asyncio": together(calls)}


if __name__ == "__main__":
    simulators = collections.defaultdict(Simulator)

    def step(request, context):
        return simulators[request[0]].step(request[1])

    async def async_step(request, context):
        return step(request, context)

    serve_grpc("unary", *({"Step": grpc.unary_unary_rpc_method_handler(f, *CODEC[::-1])} for f in (step, async_step)))
