"""Simulators for the tests."""

import contextlib
import ctypes
import dataclasses
import enum
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Its observation holds the seed, the step and a digest of the actions, so any slip shows."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = spaces.Discrete(3)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, length=None, step_s=0.0, reset_s=0.0, jitter=False, render_mode=None):
        self.fixed_length, self.step_s, self.reset_s, self.jitter = length, step_s, reset_s, jitter
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(self.reset_s)
        self.options, self.steps, self.digest = options or {}, 0, 0
        self.tag, self.length = self.np_random.random(), self.fixed_length or int(self.np_random.integers(3, 30))
        return self.observe(), {"options": options, "pid": os.getpid()}

    def step(self, action):
        time.sleep(self.step_s * (np.random.exponential() if self.jitter else 1))
        self.steps, self.digest = self.steps + 1, (self.digest * 3 + int(action) + 1) % 101
        return self.observe(), float(self.digest % 2), self.steps >= self.length, False, {"pid": os.getpid()}

    def observe(self):
        return np.array([self.tag, self.steps / 30, self.digest / 101, self.options.get("level", 0)])

    def render(self):
        return np.full((16, 16, 3), self.steps, np.uint8)


def misbehave(how):
    kind, _, amount = how.partition(":")
    until = time.monotonic() + float(amount or 1e9)
    if kind == "raise":
        raise ZeroDivisionError("the solver diverged")
    if kind == "segfault":
        print("last words", flush=True)
        ctypes.string_at(0)
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "interrupt":  # The amount is a process id.
        os.kill(int(amount), signal.SIGINT)
        time.sleep(1)
    if kind == "exit":
        sys.exit(7)
    if kind == "sleep":
        time.sleep(until - time.monotonic())
    if kind == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(1e9)
    while kind == "spin" and time.monotonic() < until:
        pass
    if kind == "child-writes":
        script = f"import time,tempfile\nf=tempfile.TemporaryFile(buffering=0)\nfor _ in range(int({amount}*20)): f.write(b'x'); time.sleep(.05)"  # noqa: E501
        subprocess.run([sys.executable, "-c", script], check=True)
    if kind == "flood":
        for _ in range(2000):
            print("chatter " * 200)


class Puppet(Counter):
    """Does what its options say: `fault` at step `at`, or returns `result`, a pickle."""

    def __init__(self, on_start="", on_close="", on_reset="", marker=None, log=None, **arguments):
        super().__init__(**{"length": 10**6, **arguments})
        self.log = log
        self.on_close, self.on_reset, self.marker, self.resets, self.gain = on_close, on_reset, marker, 0, 1
        misbehave(on_start)

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        if self.on_reset == "once" and self.resets > 1:
            raise RuntimeError("cannot be reset twice")
        misbehave((options or {}).get("in_reset", ""))
        return super().reset(seed=seed, options=options)

    def step(self, action):
        if self.log:
            with open(self.log, "a") as file:
                print(action, file=file)
        if self.steps + 1 == self.options.get("at", 1) and int(action) == self.options.get("on", int(action)):
            misbehave(self.options.get("fault", ""))
        result = super().step(action)
        if self.options.get("fault") == "nan" and self.steps == self.options.get("at", 1):
            result[0][2] = np.nan
        return pickle.loads(self.options["result"]) if "result" in self.options else result

    def surroundings(self):
        return {
            "number": int(os.environ["REMOTE_SIM_INSTANCE"]),
            "folder": tempfile.gettempdir(),
            "random": np.random.random(),
            "is_main_thread": threading.current_thread() is threading.main_thread(),
            "token": os.environ.get("REMOTE_SIM_TOKEN"),
        }

    def leave_children(self):
        return [subprocess.Popen(["sleep", "600"], start_new_session=own).pid for own in (False, True)]

    def action_masks(self):
        return np.array([True, False, True])

    def close(self):
        misbehave(self.on_close)
        if self.marker:
            Path(self.marker).touch()


class Flaky(Counter):
    """Fails in one episode of `one_in`, at a step that its seed decides."""

    def __init__(self, faults=("raise",), one_in=3, **arguments):
        super().__init__(**arguments)
        self.faults, self.one_in = faults, one_in

    def reset(self, *, seed=None, options=None):
        luck = np.random.default_rng(None if seed is None else [seed, 1])
        self.fault = str(luck.choice(self.faults)) if luck.integers(self.one_in) == 0 else ""
        self.fault_step = int(luck.integers(1, 4))
        return super().reset(seed=seed, options=options)

    def step(self, action):
        is_due = self.steps + 1 == self.fault_step
        misbehave(self.fault if is_due else "")
        observation, reward, *rest = super().step(action)
        return (observation, np.nan if is_due and self.fault == "nan" else reward, *rest)


class Licensed(Counter):
    """Holds a seat, as a file, from its construction until it is closed."""

    def __init__(self, folder, seats=10**6, **arguments):
        super().__init__(**arguments)
        self.folder = Path(folder)
        if (self.folder / "refuse").exists():
            with (self.folder / "refusals").open("a") as log:
                print(time.time(), file=log)
            raise PermissionError("no licence is available")
        self.seat = self.folder / f"seat-{os.getpid()}"
        self.seat.touch()
        if len(list(self.folder.glob("seat-*"))) > seats:
            (self.folder / "overdrawn").touch()

    def step(self, action):
        if (self.folder / "refuse").exists():
            raise PermissionError("the licence was withdrawn")
        if (self.folder / "slow").exists():
            time.sleep(20 * self.step_s)
        return super().step(action)

    def close(self):
        self.seat.unlink()


class Haunted(Counter):
    """Suffers the faults that the soak leaves for it as files."""

    def __init__(self, folder):
        super().__init__(step_s=0.05)
        self.waiting, self.curse, self.hoard = Path(folder, "waiting"), "", []
        misbehave("sleep" if self.take("*.start") else "")

    def take(self, pattern):
        for file in self.waiting.glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # Another instance was quicker.
                file.unlink()
                return file.suffix[1:]
        return ""

    def reset(self, *, seed=None, options=None):
        misbehave("raise" if self.curse in ("no-second-reset", "hang-in-close") else "")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        fault = self.take("*.step-*")[5:] if self.steps % 4 == 2 else ""
        self.curse = fault or self.curse
        if fault == "children":
            Puppet.leave_children(self)
        if self.curse == "leak":
            self.hoard.append(b"x" * 200_000)
        misbehave(fault)
        observation, reward, *rest = super().step(action)
        return (observation, np.nan if fault == "nan" else reward, *rest)

    def close(self):
        misbehave("deaf" if self.curse == "hang-in-close" else "")


class Sampler(gym.Env):
    """Has any spaces, shows samples of them, and echoes its action in the info."""

    def __init__(self, pickled):
        self.observation_space, self.action_space = pickle.loads(pickled)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1, self.np_random.random() < 0.2, np.False_, {"action": [action]}


class Tally(spaces.Space):
    def contains(self, x):
        return isinstance(x, list)


class Phase(enum.Enum):
    HEATING = "heating"


@dataclasses.dataclass
class Reading:
    kelvin: float
    lock: object = None


class Messy(gym.Env):
    """Has its own kind of space, reuses its buffers, and puts anything in its info."""

    observation_space = spaces.Dict(big=spaces.Box(0, 9, (200, 200)), small=spaces.Box(0, 9, (2,)), own=Tally())
    action_space = Tally()

    def __init__(self):
        self.big, self.small = np.zeros((200, 200), np.float32), np.zeros(2, np.float32)

    def process_id(self):
        return os.getpid()

    def reset(self, *, seed=None, options=None):
        return self.step([seed])[::4]

    def step(self, action):
        self.big += 1
        self.small += 1
        info = {"phase": Phase.HEATING, "reading": Reading(300.0, threading.Lock()), "solver": object(), "ok": 1}
        return {"big": self.big.T, "small": self.small, "own": action}, 0.0, False, False, info


class MixedInfo(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {key: values[seed] for key, values in options.items()}


def takes_config(config):
    return Counter(length=config["length"] + config.worker_index * 0)


class Shifted(gym.Env):
    observation_space = spaces.Dict(arm=spaces.Dict(angle=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3, start=5)))
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.step(0)[::4]

    def step(self, action):
        assert action in (-1, 0, 1), action
        self.steps += 1
        observation = {"arm": {"angle": np.zeros(2, np.float32), "gear": 6 + int(action)}}
        return observation, float(action), self.steps > 10, False, {"got": int(action)}


class Masked(Counter):
    observation_space = spaces.Dict(action_mask=spaces.Box(0, 1, (3,)), observations=spaces.Box(-9, 9, (4,)))

    def step(self, action):
        assert action != self.steps % 3, "a masked action was taken"
        return super().step(action)

    def observe(self):
        mask = (np.arange(3) != self.steps % 3).astype(np.float32)
        return {"action_mask": mask, "observations": super().observe().astype(np.float32)}


class Relay:
    """An RLlib-style multi-agent env, in which "late" joins and "early" leaves."""

    possible_agents = agents = ("early", "steady", "late")

    def __init__(self, step_s=0.0, crash_one_in=0):
        self.step_s, self.crash_one_in = step_s, crash_one_in

    def get_observation_space(self, agent):
        return spaces.Box(0, 99, (2,), np.float32)

    def get_action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        self.steps, self.present = 0, {"early", "steady"}
        self.crashes = bool(self.crash_one_in) and np.random.default_rng(seed).integers(self.crash_one_in) == 0
        return {agent: np.zeros(2, np.float32) for agent in sorted(self.present)}, {}

    def step(self, actions):
        assert set(actions) == self.present, (actions, self.present)
        time.sleep(self.step_s)
        self.steps += 1
        misbehave("raise" if self.crashes and self.steps == 4 else "")
        shown = sorted(self.present | ({"late"} if self.steps == 2 else set()))
        terminated = {"early": True, "__all__": False} if self.steps == 5 else {"__all__": self.steps == 8}
        self.present = {agent for agent in shown if not terminated.get(agent)}
        observations = {agent: np.array([self.steps, actions.get(agent, 0)], np.float32) for agent in shown}
        return observations, dict.fromkeys(actions, 1.0), terminated, {"__all__": False}, {}


def rllib_pair():
    from ray.rllib.env.multi_agent_env import make_multi_agent

    return make_multi_agent("CartPole-v1")({"num_agents": 2})


def wrapped_pair():
    return gym.wrappers.TransformReward(rllib_pair(), lambda rewards: dict.fromkeys(rewards, 7))


class OneSeat(Counter):
    """Loads slowly if it gets the only licence, and fails at once otherwise."""

    def __init__(self, seat):
        super().__init__()
        self.seat = Path(seat)
        self.seat.touch(exist_ok=False)
        time.sleep(2)

    def close(self):
        self.seat.unlink()


class Unseeded(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(os.urandom(4), "little"), options=options)


class OutOfBounds(Counter):
    observation_space = spaces.Box(0, 0.05, (4,), np.float64)


class SharesState(Counter):
    total = 0

    def reset(self, *, seed=None, options=None):
        SharesState.total = 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        SharesState.total += 1
        observation, _, *rest = super().step(action)
        return (observation, float(SharesState.total), *rest)


class Camera(Counter):
    observation_space = spaces.Box(0, 255, (1080, 1920, 3), np.uint8)

    def observe(self):
        return np.full((1080, 1920, 3), self.steps % 256, np.uint8)


class Computes(Counter):
    def step(self, action):
        until = time.process_time() + 0.02
        while time.process_time() < until:
            pass
        return super().step(action)


class Strict(Sampler):
    """Raises if an action is outside its space."""

    def step(self, action):
        assert self.action_space.contains(action), repr(action)
        return super().step(action)


class Choosy(gym.Env):
    """Allows two of six actions, says which by way of `source`, and raises on any other."""

    action_space = spaces.Discrete(6, start=10)

    def __init__(self, source):
        self.source, board = source, spaces.Box(0, 1, (2,))
        self.observation_space = spaces.Dict(board=board, action_mask=spaces.MultiBinary(6))
        if source != "observation":
            self.observation_space = board
        if source == "method":
            self.action_masks = lambda: self.legal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        assert self.legal[action - 10], "an illegal action was taken"
        self.steps += 1
        observation, info = self.observe()
        return observation, float(action), self.steps >= 8, False, info

    def observe(self):
        self.legal, board = self.np_random.permutation(6) < 2, self.np_random.random(2, np.float32)
        if self.source == "observation":
            return {"board": board, "action_mask": self.legal.astype(np.int8)}, {}
        masks = {"info": self.legal.tolist(), "additive": np.where(self.legal, 0, -np.inf), "short": [1, 0]}
        return board, {"action_mask": masks[self.source]} if self.source in masks else {}


class Maze(Counter):
    """Costs 1 a step, for 10 or 190 steps, so the mean return is -100 whatever the policy does."""

    def reset(self, *, seed=None, options=None):
        outcome = super().reset(seed=seed, options=options)
        self.length = int(self.np_random.choice([10, 190]))
        return outcome

    def step(self, action):
        observation, _, *rest = super().step(action)
        return (observation, -1.0, *rest)


class UsesGlobalRandom(Counter):
    def __init__(self):
        super().__init__()
        self.bias = np.random.random()

    def observe(self):
        return np.array([self.bias, np.random.random(), random.random(), self.steps])


class Shifts(Relay):
    """Agents come and go by `script`, which lists for each step who is seen, who terminates and who is truncated."""

    possible_agents = agents = ("a", "b", "c")

    def __init__(self, script, is_sloppy=False):
        self.script, self.is_sloppy = script, is_sloppy

    def reset(self, *, seed=None, options=None):
        self.steps = -1
        return self.step({})[::4]

    def step(self, actions):
        self.steps += 1
        seen, *flags = self.script[self.steps]
        terminated, truncated = ({**dict.fromkeys(who.strip("*"), True), "__all__": "*" in who} for who in flags)
        if self.is_sloppy:
            rewards = {agent: np.ones(1) for agent in actions if agent != "b"}
            return {agent: [self.steps, 0] for agent in seen}, rewards, terminated, truncated, None
        observations = {agent: np.array([self.steps, 0], np.float32) for agent in seen}
        return observations, dict.fromkeys(actions, 1.0), terminated, truncated, {}


class Team:
    """Two Counters as two agents, which act together or in turn. Each leaves when its own count is over."""

    possible_agents = agents = ("a", "b")

    def __init__(self, takes_turns):
        self.takes_turns, self.counters = takes_turns, {"a": Counter(), "b": Counter()}

    def get_observation_space(self, agent):
        return Counter.observation_space

    def get_action_space(self, agent):
        return Counter.action_space

    def reset(self, *, seed=None, options=None):
        for number, counter in enumerate(self.counters.values()):
            counter.reset(seed=seed + number)
        self.present = ["a", "b"]
        return self.observe(self.present[: 1 if self.takes_turns else 2]), {}

    def step(self, actions):
        outcomes = {agent: self.counters[agent].step(action) for agent, action in actions.items()}
        leaving = [agent for agent, outcome in outcomes.items() if outcome[2]]
        self.present = [agent for agent in reversed(self.present) if agent not in leaving]
        shown = leaving + self.present[: 1 if self.takes_turns else 2]
        terminated = {**dict.fromkeys(leaving, True), "__all__": not self.present}
        rewards = {agent: outcome[1] for agent, outcome in outcomes.items()}
        return self.observe(shown), rewards, terminated, {"__all__": False}, {}

    def observe(self, agents):
        return {agent: self.counters[agent].observe() for agent in agents}


def screen():
    shown = spaces.Box(-9, 9, (2, 2, 1), np.float32)
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda state: state.reshape(2, 2, 1), shown)


gym.register("Counter-v0", Counter)
gym.register("Screen-v0", screen)


class Sparse(Counter):
    """Pays nothing until its reset option `level` is set."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return (observation, reward * self.options.get("level", 0), *rest)
