"""When faults stop a run, for any order of them."""

from hypothesis import given
from hypothesis import strategies as st

from bridge import SimulatorStartError
from bridge.rllib.sampling.failures import FailurePolicy

SERVERS = ("a", "b")
# A server, and the steps after which its episode failed, or None if it finished.
episodes = st.lists(st.tuples(st.sampled_from(SERVERS), st.sampled_from([None, 200, *[0, 199] * 15])), max_size=80)


@given(episodes, st.integers(1, 4))
def test_a_run_stops_just_when_every_server_has_failed_too_often_in_a_row(history, instances):
    policy, in_a_row = FailurePolicy(1, has_worked=True), dict.fromkeys(SERVERS, 0)
    for server, steps in [*history, *[(server, 0) for server in SERVERS] * 14]:
        in_a_row[server] = 0 if steps in (None, 200) else in_a_row[server] + 1
        if steps is None:
            policy.episode_finished(server)
        else:
            delay_s = policy.episode_failed(server, instances, steps, is_penalised=False)
            assert (delay_s > 0) == (in_a_row[server] >= 10 + instances)
        assert policy.all_are_broken(SERVERS) == (min(in_a_row.values()) >= 10 + instances)
    assert policy.all_are_broken(SERVERS) and not policy.all_are_broken([])


@given(st.lists(st.integers(1, 500), max_size=300))
def test_crashes_that_the_policy_may_have_caused_never_stop_a_run(lengths):
    policy = FailurePolicy(1, has_worked=True)
    assert not any(policy.episode_failed("a", 1, steps, is_penalised=True) for steps in lengths)
    assert not policy.all_are_broken(["a"])


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([False] * 9 + [True])), max_size=40))
def test_starts_back_off_and_are_given_up_only_if_none_ever_worked(attempts):
    policy, failures, has_worked = FailurePolicy(3, has_worked=False), [0, 0, 0], False
    for slot, works in attempts:
        has_worked |= works
        failures[slot] = 0 if works else failures[slot] + 1
        if works:
            policy.episode_began(slot)
        else:
            assert policy.start_failed(slot, SimulatorStartError("no")) == min(0.25 * 2 ** (failures[slot] - 1), 30)
        assert policy.never_starts([]) == (not has_worked and sum(failures) >= 3)
        assert not policy.never_starts([slot for slot in range(3) if not failures[slot]]) or all(failures)
