"""When pods are given up, and asked for again."""

from bridge.targets.k8s.fleet import Fleet
from bridge.targets.k8s.room import FIRST_RETRY_S, PATIENCE_S, REFUSED_PATIENCE_S, Room

FULL = Fleet(replicas=10, placed=4, leaving=0, obstacle="Insufficient cpu")
SETTLED = Fleet(replicas=4, placed=4, leaving=0, obstacle="")


def test_pods_are_given_up_only_after_an_unbroken_wait():
    room = Room()
    assert room.next_limit(None, FULL, 0) is None
    assert room.next_limit(None, SETTLED, PATIENCE_S - 1) is None
    assert room.next_limit(None, FULL, PATIENCE_S) is None
    assert room.next_limit(None, FULL, 2 * PATIENCE_S) == 4


def test_they_are_asked_for_again_ever_less_often():
    room = Room()
    now = 0
    for wait_s in (FIRST_RETRY_S, 2 * FIRST_RETRY_S):
        room.next_limit(None, FULL, now)
        now += PATIENCE_S
        assert room.next_limit(None, FULL, now) == 4
        assert room.next_limit(4, SETTLED, now) == 4
        now += wait_s
        assert room.next_limit(4, SETTLED, now - 1) == 4
        assert room.next_limit(4, SETTLED, now) is None


def test_one_pod_makes_way_for_a_rolling_update_but_no_second():
    room = Room()
    room.next_limit(4, Fleet(4, 4, 0, "Insufficient cpu"), 0)
    assert room.next_limit(4, Fleet(4, 4, 0, "Insufficient cpu"), PATIENCE_S) == 3
    room.next_limit(3, Fleet(3, 3, 0, "Insufficient cpu"), PATIENCE_S + 1)
    assert room.next_limit(3, Fleet(3, 3, 0, "Insufficient cpu"), 2 * PATIENCE_S + 1) == 3


def test_the_place_of_a_pod_that_is_finishing_its_episodes_is_waited_for():
    room = Room()
    updating = Fleet(replicas=4, placed=4, leaving=1, obstacle="Insufficient cpu")
    assert [room.next_limit(None, updating, step * PATIENCE_S) for step in range(4)] == [None] * 4


def test_a_quota_is_not_waited_for():
    room = Room()
    refused = FULL._replace(obstacle="exceeded quota", is_refused=True)
    assert [room.next_limit(None, refused, now) for now in (0, REFUSED_PATIENCE_S)] == [None, 4]
