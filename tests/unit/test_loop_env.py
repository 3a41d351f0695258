"""The adapter for a simulator that owns its loop."""

import ctypes
import threading

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

from examples.queueing import JOBS, Workshop
from sim_server.loop_env import LoopEnv


class Loop(LoopEnv):
    def __init__(self):
        self.log = []

    def run(self, options):
        total = 0
        try:
            for step in range(options["steps"]):
                action = self.decide(total, step, truncated=step == options.get("cut"), info={"step": step})
                total += 10 // action
        finally:
            self.log.append(f"left at {total}")
        return total, 99.0, {"last": True}


def test_an_episode_runs_to_its_end():
    env = Loop()
    assert env.reset(options={"steps": 2}) == (0, {"step": 0})
    assert [env.step(1), env.step(2)] == [(10, 1, False, False, {"step": 1}), (15, 99.0, True, False, {"last": True})]
    with pytest.raises(gym.error.ResetNeeded):
        env.step(1)


def test_a_reset_or_close_in_mid_episode_leaves_the_loop_first():
    env, threads = Loop(), threading.active_count()
    env.reset(options={"steps": 9})
    env.step(1)
    assert (env.reset(options={"steps": 9, "cut": 1})[0], env.log) == (0, ["left at 10"])
    assert env.step(5)[3] is True
    env.close()
    env.close()
    assert (env.log, threading.active_count() <= threads) == (["left at 10", "left at 2"], True)


def test_an_exception_comes_from_the_call_that_caused_it():
    env = Loop()
    env.reset(options={"steps": 9})
    with pytest.raises(ZeroDivisionError):
        env.step(0)
    with pytest.raises(KeyError, match="steps"):
        env.reset(options={})
    with pytest.raises(RuntimeError, match="before it asked for any action"):
        env.reset(options={"steps": 0})
    env.reset(options={"steps": 9})
    assert env.step(1)[0] == 10


@pytest.mark.filterwarnings("ignore")
def test_a_loop_in_c_that_swallows_exceptions_is_stopped_by_its_hook():
    class Engine(LoopEnv):
        def run(self, options):
            self.is_running = True
            callback = ctypes.CFUNCTYPE(None)(lambda: self.decide(0))
            while self.is_running:
                callback()

        def stop(self):
            self.is_running = False

    env = Engine()
    for _ in range(2):
        env.reset()
        assert env.step(0) == (0, 0.0, False, False, {})
    env.close()
    assert not env.is_running


@pytest.mark.filterwarnings("ignore")
def test_the_simpy_example_follows_gymnasiums_rules():
    env = Workshop()
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    assert [env.step(0)[2] for _ in range(JOBS)] == [False] * (JOBS - 1) + [True]
