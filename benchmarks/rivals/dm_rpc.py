"""dm-env-rpc: a stream for each env, with its own tensor packing."""

import grpc
import tree
from dm_env_rpc.v1 import connection, dm_env_rpc_pb2, dm_env_rpc_pb2_grpc, tensor_utils

from benchmarks.rivals import OPTIONS, Simulator, run, serve_grpc, together

SERVER_KINDS = ("threads", "asyncio")


def _request(action):
    step = dm_env_rpc_pb2.StepRequest(actions={1: tensor_utils.pack_tensor(action)})
    return dm_env_rpc_pb2.EnvironmentRequest(step=step)


def _unpack(response):
    return {uid: tensor_utils.unpack_tensor(tensor) for uid, tensor in response.step.observations.items()}


def clients(addresses, count, action, cleanup):
    channels = [cleanup.enter_context(grpc.insecure_channel(address, OPTIONS)) for address in addresses]
    stubs = [dm_env_rpc_pb2_grpc.EnvironmentStub(channel) for channel in channels]
    streams = [connection.StreamReaderWriter(stubs[i % len(stubs)], None) for i in range(count)]

    def blocking():
        for stream in streams:
            stream.write(_request(action))
        return len([_unpack(stream.read()) for stream in streams])

    async def connect():
        opened = [grpc.aio.insecure_channel(address, OPTIONS) for address in addresses]
        return opened, [dm_env_rpc_pb2_grpc.EnvironmentStub(opened[i % len(opened)]).Process() for i in range(count)]

    def caller(stream):
        async def call():
            await stream.write(_request(action))
            return _unpack(await stream.read())

        return call

    async_channels, async_streams = run(connect())
    cleanup.callback(lambda: [run(channel.close()) for channel in async_channels])
    return {"blocking": blocking, "asyncio": together([caller(stream) for stream in async_streams])}


def _answer(simulator, request):
    observation, reward, terminated, truncated, info = simulator.step(
        tensor_utils.unpack_tensor(request.step.actions[1])
    )
    leaves = tree.flatten([observation, reward, info])
    step = dm_env_rpc_pb2.StepResponse(
        state=dm_env_rpc_pb2.TERMINATED if terminated or truncated else dm_env_rpc_pb2.RUNNING,
        observations={uid: tensor_utils.pack_tensor(leaf) for uid, leaf in enumerate(leaves)},
    )
    return dm_env_rpc_pb2.EnvironmentResponse(step=step)


if __name__ == "__main__":

    def process(requests, context):
        simulator = Simulator()
        return (_answer(simulator, request) for request in requests)

    async def async_process(requests, context):
        simulator = Simulator()
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(_answer(simulator, request))

    codec = dm_env_rpc_pb2.EnvironmentRequest.FromString, dm_env_rpc_pb2.EnvironmentResponse.SerializeToString
    methods = [{"Process": grpc.stream_stream_rpc_method_handler(f, *codec)} for f in (process, async_process)]
    serve_grpc("dm_env_rpc.v1.Environment", *methods)
