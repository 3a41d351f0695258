"""The parts that decide without any I/O."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo import PPOConfig

from bridge import RemoteSimError
from bridge.pool import placement
from bridge.pool.timeouts import CallTimeouts, Phase
from bridge.rllib.autoconfig import sizing
from bridge.rllib.autoconfig.table import Choice
from bridge.rllib.learning.threads import free_threads
from bridge.rllib.sampling.episodes import Ending, Episode
from bridge.rllib.sampling.instance_count import InstanceCount, Period, Timing
from bridge.rllib.sampling.pacing import BurstLimiter
from bridge.rllib.sampling.seeds import Seeds
from bridge.rllib.sampling.spreading import Spreader
from bridge.settings import Settings
from sim_cli.progress import limiting_part
from sim_protocol import resources
from sim_protocol.v1 import simulator_pb2 as pb

counts = st.integers(1, 300)


@given(st.floats(0, 100), st.floats(0.5, 64), counts, counts, st.integers(0, 3), st.integers(16, 50_000))
def test_sizes_never_pass_a_hard_limit(wait_s, cpus, capacity, seats, evaluators, batch):
    facts = sizing.Facts(
        Timing(wait_s, 0, 0.001, 0.001),
        cpus,
        runner_room=int(cpus) - (cpus >= 1),
        most_for_learner=Choice(batch // sizing.MIN_FRAGMENT, ""),
        capacity=capacity,
        max_instances=seats,
        evaluation_runners=evaluators,
    )
    try:
        sizes = sizing.size(facts)
    except RemoteSimError:
        assert min(capacity, seats) < 1 + evaluators
    else:
        assert 1 <= sizes.total(facts) <= min(capacity, seats)
        most = sizes.most_envs * max(sizes.runners.value, 1)
        assert sizes.training() <= most <= min(batch // sizing.MIN_FRAGMENT, capacity, seats)


@given(st.integers(10, 3000), st.integers(1, 40), st.integers(1, 200))
def test_the_fragment_rule_is_rllibs(batch, envs, fragment):
    config = PPOConfig().training(train_batch_size_per_learner=batch)
    config.env_runners(num_env_runners=1, num_envs_per_env_runner=envs, rollout_fragment_length=fragment)
    is_accepted = False
    with contextlib.suppress(ValueError):
        config.validate_train_batch_size_vs_rollout_fragment_length()
        is_accepted = True
    assert sizing.fits_batch(batch, envs * fragment) == is_accepted


@given(st.lists(counts, min_size=1, max_size=6), st.lists(st.integers(1, 20), min_size=1, max_size=9))
def test_shares_are_even_and_leave_nothing_idle(wants, capacities):
    claims = [pb.Claim(client=str(i), wanted=wanted) for i, wanted in enumerate(wants)]
    beats = [pb.Heartbeat(load=pb.Load(capacity=capacity), claims=claims) for capacity in capacities]
    shares = [placement.fair_share(claim, beats) for claim in claims]
    assert sum(shares) == min(sum(wants), sum(capacities))
    assert all(share == wanted or share >= max(shares) - 1 for share, wanted in zip(shares, wants))


def test_equal_servers_are_chosen_at_random():
    beat = pb.Heartbeat(load=pb.Load(capacity=2))
    links = [SimpleNamespace(name=i, free=2, avoid_until=0, heartbeat=beat) for i in range(4)]
    assert {placement.choose(links, 1).name for _ in range(200)} == {0, 1, 2, 3}


@given(st.integers(0, 2**31), st.lists(st.tuples(st.integers(1, 3), st.integers(0, 20), st.booleans()), max_size=30))
def test_no_seed_repeats_across_runners_and_restarts(run_seed, calls):
    driver, runners, drawn = Seeds(run_seed, 0, 4, is_evaluation=False), {}, []
    for lane, count, dies in calls:
        seeds = runners.setdefault(lane, Seeds(run_seed, lane, 4, is_evaluation=False))
        seeds.continue_from(driver.floor, unreported=20)
        drawn += [seeds.draw() for _ in range(count)]
        if dies:
            del runners[lane]
            driver.skip_lost(20)
        else:
            driver.continue_from(max(driver.floor, seeds.floor))
    assert len(set(drawn)) == len(drawn)
    assert all(0 <= seed < 2**30 <= Seeds(run_seed, 1, 4, is_evaluation=True).draw() < 2**31 for seed in drawn)


def test_the_default_patience():
    patience = CallTimeouts(Settings(target="a:1"))
    patience.saw(Phase.STEP, 0.001)
    patience.saw(Phase.RESET, 100)
    assert not patience.reason_to_stop(Phase.STEP, 3599, idle_s=299)
    assert "hung" in patience.reason_to_stop(Phase.STEP, 301, idle_s=301)
    assert not patience.reason_to_stop(Phase.RESET, 900, idle_s=900)
    assert "max_call_s" in patience.reason_to_stop(Phase.START, 3601, idle_s=0)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        (
            {
                "proc/self/cgroup": "0::/pod/box",
                "sys/fs/cgroup/pod/cpu.max": "150000 100000",
                "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            },
            1.5,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            0.5,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            6,
        ),
        ({}, 6),
    ],
)
def test_cpus_under_cgroups(files, cpus, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6))  # A cpuset shows up here.
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.granted_cpus(tmp_path) == cpus


@pytest.mark.parametrize(
    ("sample_s", "wait_s", "utilisation", "more", "part"),
    [
        (2, 1.9, 0.2, {}, "learner"),
        (1, 0.9, 0.01, {}, "learner"),
        (2, 1.9, 0.2, {"evaluation_s": 7}, "evaluation"),
        (9, 1, 0.1, {}, "policy"),
        (9, 8, 0.6, {}, "simulators"),
        (4, 3, 0.9, {}, "simulators"),
        (9, 8, 0.1, {}, "round trips"),
        (9, 8, 0.1, {"simulator_starting_s": 80}, "start-up"),
    ],
)
def test_the_limit_of_a_run(sample_s, wait_s, utilisation, more, part):
    own = {"sample_s": sample_s, "wait_s": wait_s, "utilisation": utilisation, "evaluation_s": 0}
    own.update({"simulator_starting_s": 0, "simulator_held_s": 100, **more})
    assert limiting_part(own, iteration_s=10, runners=1) == part


def settled_count(count, wait_s, cpu_s, cpus=2):
    """The count after a while, for local instances that share those CPUs with a runner of 0.1 ms a step."""
    counter = InstanceCount(count, 250, cpus, probed_wait_s=wait_s)
    for _ in range(12):
        speed = min(counter.count / wait_s, cpus / (cpu_s + 0.0001))
        idle_cpus = cpus - speed * (cpu_s + 0.0001)
        steps = int(60 * speed)
        counter.seen = Period(60, steps, steps, 60 * counter.count, steps * cpu_s, 0, 60 * idle_cpus)
        counter.review()
    return counter.count


def test_a_wrong_count_is_corrected_during_the_run():
    assert settled_count(8, wait_s=0.2, cpu_s=0.0001) == 250
    assert 8 <= settled_count(250, wait_s=0.05, cpu_s=0.05) <= 16
    assert settled_count(8, wait_s=0.05, cpu_s=0.05) == 8


@pytest.mark.parametrize(("cores", "threads"), [(0.4, 1), (1.5, 1), (1.95, 2), (3.2, 3), (64, 4)])
def test_torch_gets_only_the_cores_that_are_free(cores, threads):
    assert free_threads(4, cores) == threads


def run_spreader(instances, draw_length, steps, seed):
    """Steps all instances in turn, and gives the episodes that run, and those that ended by order of start."""
    spreader, started = Spreader(32, instances, seed), []

    def begin():
        episode = Episode(0, None)
        spreader.began(episode)
        started.append(episode)
        return episode, draw_length()

    running = [begin() for _ in range(instances)]
    for _ in range(steps):
        for index, (episode, length) in enumerate(running):
            episode.steps += 1
            if episode.steps >= min(length, episode.cut_at):
                episode.ending = Ending.FINISHED if episode.steps >= length else Ending.CUT
                spreader.ended(episode)
                running[index] = begin()
    return [episode for episode, _ in running], [episode for episode in started if episode.ending]


@pytest.mark.parametrize("steps", [300, 720, 1000, 2500])
def test_instances_are_spread_over_an_episode_of_unknown_length(steps):
    running, ended = run_spreader(200, lambda: 720, steps, seed=0)
    counts, _ = np.histogram([episode.steps for episode in running], bins=4, range=(0, min(steps, 720)))
    assert 25 <= counts.min() <= counts.max() <= 80
    assert all(episode.is_counted for episode in ended if episode.ending is Ending.FINISHED)


def test_short_episodes_are_never_cut_and_cuts_leave_no_bias():
    draw = np.random.default_rng(0)
    assert {episode.ending for episode in run_spreader(64, lambda: draw.integers(5, 30), 300, 0)[1]} == {
        Ending.FINISHED
    }
    lengths = []
    for seed in range(30):
        _, ended = run_spreader(40, lambda: draw.choice([100, 700], p=[0.2, 0.8]), 4000, seed)
        lengths += [
            episode.steps for episode in ended[:150] if episode.is_counted and episode.ending is Ending.FINISHED
        ]
    assert 0.17 < np.mean(np.array(lengths) == 100) < 0.23


@given(st.integers(1, 3000), st.floats(1e-6, 100))
def test_pacing_spreads_a_crowd_over_less_than_one_step(instances, step_s):
    pace, now, sizes = BurstLimiter(), 0.0, []
    pace.fit(instances, step_s)
    while left := instances - sum(sizes):
        now += pace.delay_s(now)
        sizes.append(int(min(left, pace.allowance(now))))
        pace.took(now, sizes[-1])
    assert now <= min(step_s, 0.00025 * instances)
    assert sizes == [instances] if instances <= 64 else max(sizes) <= 32 and min(sizes[:-1]) >= 15
