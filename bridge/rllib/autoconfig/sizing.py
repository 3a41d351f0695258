"""How many runners and instances to use, and why. No I/O."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.rllib.autoconfig.table import AS_SET, Choice
from bridge.rllib.sampling.instance_count import Timing, computable, drivable
from sim_protocol.errors import CapacityError, ConfigError
from sim_protocol.limits import MAX_INSTANCES

# Shorter fragments leave too little of each episode to estimate advantages from.
MIN_FRAGMENT = 16
# What a runner spends on a step besides the policy, which one probed instance cannot show.
TRANSPORT_S = 0.00006
# Without a probe: a simulator of the kind that is worth running remotely. It may compute all that time.
ASSUMED = Timing(wait_s=0.02, simulator_cpu_s=0.02, row_s=2 * TRANSPORT_S, pass_s=0.0003)


@dataclass(frozen=True)
class Facts:
    """All that the counts depend on."""

    timing: Timing | None  # None if nothing was measured
    cpus: float
    runner_room: int  # remote runners that Ray has CPUs for
    most_for_learner: Choice | None = None  # instances
    prefers_remote: bool = False  # even where one runner is enough
    per_process: int = 1
    capacity: int | None = None  # None if it can grow
    max_instances: int | None = None
    local_memory_room: int | None = None  # instances; set if they run beside the runners
    evaluation_runners: int = 0  # that hold instances
    evaluation_episodes: float = math.inf
    extra_holders: int = 0
    given: dict[str, int] = field(default_factory=dict)  # "runners", "envs", "evaluation_envs"


class Sizes(NamedTuple):
    """The counts. `most_envs` is how far a runner may go by itself, if what it sees calls for that."""

    runners: Choice
    envs: Choice
    most_envs: int
    evaluation_envs: Choice | None

    def training(self) -> int:
        """The instances that sample for the learner."""
        return int(self.envs.value * max(self.runners.value, 1))

    def total(self, facts: Facts) -> int:
        """All instances that the algorithm holds."""
        evaluation = self.evaluation_envs.value * facts.evaluation_runners if self.evaluation_envs else 0
        return int(self.training() + self.envs.value * facts.extra_holders + evaluation)


def size(facts: Facts) -> Sizes:
    """Chooses the counts that the user has not.

    Raises:
        ConfigError, CapacityError: if what the user chose passes a limit.
    """
    timing = facts.timing or ASSUMED
    given = facts.given
    basis = f"steps of {timing.wait_s * 1000:.3g} ms" if facts.timing else "steps that were not timed"
    each = Choice(drivable(timing), f"what one runner can serve, with {basis}")
    if each.value <= facts.per_process:
        each = Choice(facts.per_process, "one packed process")
    seats = _seats(facts)
    evaluation = _evaluation_envs(facts, seats.value, each.value)
    kept = evaluation.value * facts.evaluation_runners if evaluation else 0

    limit = Choice(max(seats.value - kept, 1), seats.why + (f", {kept} kept for evaluation" if kept else ""))
    limit = min(limit, facts.most_for_learner or limit)
    useful = limit
    if facts.local_memory_room is not None:
        cpus = f"the same {facts.cpus:g} CPUs"
        why = f"the simulator computes on {cpus}" if facts.timing else f"the simulator may compute on {cpus}"
        useful = min(limit, Choice(max(computable(timing, facts.cpus), facts.per_process), why))

    runners = _given(given, "runners") or _runners(facts, useful.value, each.value)
    holders = max(runners.value, 1) + facts.extra_holders
    envs = _given(given, "envs") or min(each, Choice(max(useful.value // holders, 1), useful.why))
    sizes = Sizes(runners, envs, max(limit.value // holders, envs.value), evaluation)
    needs = f"{max(runners.value, 1)} runners x {envs.value} envs" + (f" + {kept} for evaluation" if kept else "")
    if facts.max_instances and sizes.total(facts) > facts.max_instances:
        raise ConfigError(
            f"needed {sizes.total(facts)} instances ({needs}), but `max_instances` is {facts.max_instances}"
        )
    if facts.capacity is not None and sizes.total(facts) > facts.capacity:
        raise CapacityError(
            f"needed {sizes.total(facts)} instances ({needs}), but {facts.capacity} are free. "
            "Raise --capacity, add servers, or ask for fewer"
        )
    return sizes


def _seats(facts: Facts) -> Choice:
    limits = [Choice(MAX_INSTANCES, "the protocol's limit")]
    if facts.capacity is not None:
        limits.append(Choice(facts.capacity, f"{facts.capacity} instances are free"))
    if facts.max_instances:
        limits.append(Choice(facts.max_instances, f"max_instances is {facts.max_instances}"))
    if facts.local_memory_room is not None:
        limits.append(Choice(max(facts.local_memory_room, 2), f"memory holds {facts.local_memory_room} instances"))
    return min(limits)


def _evaluation_envs(facts: Facts, seats: int, each: int) -> Choice | None:
    if not facts.evaluation_runners:
        return None
    needed = math.ceil(min(facts.evaluation_episodes, MAX_INSTANCES) / facts.evaluation_runners)
    affordable = max(1, min(seats // 5 // facts.evaluation_runners, each))
    why = "one for each episode" if needed <= affordable else "at most a fifth of all instances"
    return _given(facts.given, "evaluation_envs") or Choice(min(needed, affordable), why)


def _runners(facts: Facts, instances: int, each: int) -> Choice:
    if "envs" in facts.given:
        each = facts.given["envs"]
        wanted = max(instances // each, 1)
    else:
        wanted = math.ceil(instances / each)
    count = min(wanted, facts.runner_room)
    if count == 0 or (count == 1 and not facts.prefers_remote):
        why = "one runner is enough" if wanted == 1 else f"{facts.cpus:g} CPUs leave room for one runner"
        return Choice(0, f"{why}, so it runs in this process")
    return Choice(count, f"each serves {each} instances" if count == wanted else "the CPUs that Ray has left")


def _given(given: dict[str, int], name: str) -> Choice | None:
    return Choice(given[name], AS_SET) if name in given else None


def fits_batch(batch: int, steps_in_round: int) -> bool:
    """RLlib's rule: whole rounds must reach the batch, and pass it by 10% at most."""
    return math.ceil(batch / steps_in_round) * steps_in_round - batch <= 0.1 * batch


def nearest_fragments(batch: int, instances: int, fragment: int) -> list[int]:
    """The closest fragment lengths below and above one that RLlib accepts."""
    below = next((n for n in range(min(fragment, 2 * batch), 0, -1) if fits_batch(batch, n * instances)), None)
    above = next((n for n in range(fragment, 2 * batch // instances + 1) if fits_batch(batch, n * instances)), None)
    return [n for n in (below, above) if n]


def sample_timeout_s(timing: Timing | None, steps_each: float) -> float:
    """Runners return before it with what they have, so it only has to catch a frozen runner."""
    timing = timing or ASSUMED
    return float(max(60, math.ceil(3 * steps_each * (timing.wait_s + timing.pass_s))))
