"""OpenEnv: a WebSocket for each env, on uvloop, with steps run on the event loop and not in threads."""

import base64
import functools
import socket
import sys
from typing import Any

import numpy as np
import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.generic_client import GenericEnvClient

from benchmarks.rivals import Simulator, run, together
from sim_protocol.transport.addresses import READY_LINE

SERVER_KINDS = ("plain", "deflate")


def _to_json(value):
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.size > 1000:
        return base64.b64encode(value).decode()
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def _to_arrays(value):
    if isinstance(value, dict):
        return {key: _to_arrays(item) for key, item in value.items()}
    return np.frombuffer(base64.b64decode(value), np.uint8) if isinstance(value, str) else np.array(value, np.float32)


def clients(addresses, count, action, cleanup):
    async def connect():
        made = [GenericEnvClient(base_url=f"http://{addresses[i % len(addresses)]}") for i in range(count)]
        for client in made:
            await client.connect()
            await client.reset()
        return made

    async def close():
        for client in connected:
            await client.close()

    async def step(client):
        return _to_arrays((await client.step({"value": _to_json(action)})).observation["value"])

    connected = run(connect())
    cleanup.callback(lambda: run(close()))
    return {"asyncio": together([functools.partial(step, client) for client in connected])}


class Move(Action):
    value: Any


class PolicySpaces(Observation):
    value: Any = None
    info: Any = None


class Hosted(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, **arguments):
        self.simulator = Simulator()
        return PolicySpaces()

    def step(self, action, **arguments):
        value = np.array(action.value, np.float32) if isinstance(action.value, list) else action.value
        observation, reward, terminated, truncated, info = self.simulator.step(value)
        return PolicySpaces(
            value=_to_json(observation), info=_to_json(info), reward=float(reward), done=terminated or truncated
        )

    async def step_async(self, action, **arguments):
        return self.step(action)


if __name__ == "__main__":
    listener = socket.create_server((sys.argv[2], 0))
    app = create_fastapi_app(Hosted, Move, PolicySpaces, max_concurrent_envs=256)
    settings = uvicorn.Config(
        app, loop="uvloop", log_level="error", ws_per_message_deflate=sys.argv[3] == "deflate", ws_ping_interval=None
    )
    print(f"{READY_LINE}{sys.argv[2]}:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(settings).run([listener])
