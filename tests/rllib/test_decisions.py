"""The parts that decide without any I/O."""

import contextlib
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo import PPOConfig

from bridge import RemoteSimError, placement, resources
from bridge.patience import Patience, Phase
from bridge.rllib.autoconfig import sizing
from bridge.rllib.sampling.pacing import BurstLimiter
from bridge.rllib.sampling.seeds import Seeds
from bridge.settings import Settings
from sim_cli.progress import limiting_part
from sim_protocol.v1 import simulator_pb2 as pb

counts = st.integers(1, 300)


@given(st.floats(0, 100), st.floats(0.5, 64), counts, counts, st.integers(0, 3), st.integers(16, 50_000))
def test_sizes_never_pass_a_hard_limit(wait_s, cpus, capacity, seats, evaluators, batch):
    facts = sizing.Facts(
        sizing.Timing(wait_s, 0.001, 0), cpus, max(int(cpus) - 1, 1), batch, 1, capacity, seats, None, evaluators
    )
    try:
        sizes = sizing.size(facts)
    except RemoteSimError:
        assert min(capacity, seats) < 1 + evaluators
    else:
        assert 1 <= sizes.total(facts) <= min(capacity, seats)
        assert sizes.envs.value * sizes.runners.value <= batch // sizing.MIN_FRAGMENT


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
    patience = Patience(Settings(target="a:1"))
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
    ("sample_s", "wait_s", "utilisation", "part"),
    [(2, 1.9, 0.2, "learner"), (9, 1, 0.1, "policy"), (9, 8, 0.8, "simulators"), (9, 8, 0.1, "network")],
)
def test_the_limit_of_a_run(sample_s, wait_s, utilisation, part):
    assert limiting_part({"runner_s": 10, "sample_s": sample_s, "wait_s": wait_s, "utilisation": utilisation}) == part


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
