"""How many runners and instances to use, and why. No I/O."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sim_protocol.errors import CapacityError, ConfigError
from sim_protocol.limits import MAX_INSTANCES

# Shorter fragments leave too little of each episode to estimate advantages from.
MIN_FRAGMENT = 16
# Busy instances share CPUs, but a few to each keep them fed while the policy runs.
_BUSY_INSTANCES_PER_CPU = 4


class Choice(NamedTuple):
    value: Any
    why: str


@dataclass(frozen=True)
class Timing:
    wait_s: float  # for one step of one instance
    compute_s: float  # of the runner, for that step
    cpu_share: float  # of the wait, which the simulator spends computing
    is_measured: bool = True


# Without a probe: a simulator of the kind that is worth running remotely.
ASSUMED = Timing(wait_s=0.02, compute_s=0.001, cpu_share=0.0, is_measured=False)


@dataclass(frozen=True)
class Facts:
    timing: Timing
    cpus: float
    runner_cpus: int  # runners that Ray has room for
    steps_per_update: int | None  # None where fragments need no length (DQN, SAC)
    per_process: int = 1
    capacity: int | None = None  # None if it can grow
    max_instances: int | None = None
    local_memory_room: int | None = None  # instances; set if they run beside the runners
    evaluation_runners: int = 0  # that hold instances
    evaluation_episodes: float = math.inf
    extra_holders: int = 0
    given: dict[str, int] = field(default_factory=dict)  # "runners", "envs", "evaluation_envs"


class Sizes(NamedTuple):
    runners: Choice
    envs: Choice
    evaluation_envs: Choice | None

    def total(self, facts: Facts) -> int:
        evaluation = self.evaluation_envs.value * facts.evaluation_runners if self.evaluation_envs else 0
        return int(self.envs.value * (max(self.runners.value, 1) + facts.extra_holders) + evaluation)


def size(facts: Facts) -> Sizes:
    timing, given, cpus = facts.timing, facts.given, max(1, round(facts.cpus))
    ratio = timing.wait_s / timing.compute_s
    drivable = max(math.ceil(cpus * (1 + ratio)), facts.per_process)
    basis = f"{cpus} CPUs x (1 + {'measured' if timing.is_measured else 'assumed'} wait/compute of {ratio:.1f})"
    if drivable == facts.per_process > 1:
        basis = "one packed process"

    limits = [Choice(MAX_INSTANCES, "the protocol's limit")]
    if facts.capacity is not None:
        limits.append(Choice(facts.capacity, f"{facts.capacity} instances are free"))
    if facts.max_instances:
        limits.append(Choice(facts.max_instances, f"max_instances is {facts.max_instances}"))
    if facts.local_memory_room is not None:
        limits.append(Choice(max(facts.local_memory_room, 2), f"memory holds {facts.local_memory_room} instances"))
    seats = min(limits)

    evaluation = None
    if facts.evaluation_runners:
        needed = math.ceil(min(facts.evaluation_episodes, MAX_INSTANCES) / facts.evaluation_runners)
        affordable = max(1, min(seats.value // 5 // facts.evaluation_runners, drivable))
        why = "one for each episode" if needed <= affordable else "at most a fifth of all instances"
        evaluation = _given(given, "evaluation_envs") or Choice(min(needed, affordable), why)
    kept = evaluation.value * facts.evaluation_runners if evaluation else 0

    ceilings = [Choice(max(seats.value - kept, 1), seats.why + (f", {kept} kept for evaluation" if kept else ""))]
    if facts.steps_per_update:
        most = max(facts.steps_per_update // MIN_FRAGMENT, 1)
        ceilings.append(Choice(most, f"fragments of at least {MIN_FRAGMENT} steps in the train batch"))
    if facts.local_memory_room is not None and timing.cpu_share > 0.5:
        most = _BUSY_INSTANCES_PER_CPU * cpus * facts.per_process
        ceilings.append(Choice(most, f"the simulator computes on the same {cpus} CPUs"))
    ceiling = min(ceilings)

    each = given.get("envs", drivable)
    wanted = max(1, ceiling.value // each if "envs" in given else math.ceil(ceiling.value / each))
    runners = _given(given, "runners") or (
        Choice(wanted, f"each can drive {each} instances")
        if wanted <= facts.runner_cpus
        else Choice(facts.runner_cpus, f"{facts.cpus:g} CPUs, less the learner's")
    )
    share = max(ceiling.value // (max(runners.value, 1) + facts.extra_holders), 1)
    envs = _given(given, "envs") or (Choice(drivable, basis) if drivable <= share else Choice(share, ceiling.why))

    sizes = Sizes(runners, envs, evaluation)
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


def _given(given: dict[str, int], name: str) -> Choice | None:
    return Choice(given[name], "as you set it") if name in given else None


def fits_batch(batch: int, steps_in_round: int) -> bool:
    """RLlib's rule: whole rounds must reach the batch, and pass it by 10% at most."""
    return math.ceil(batch / steps_in_round) * steps_in_round - batch <= 0.1 * batch


def nearest_fragments(batch: int, instances: int, fragment: int) -> list[int]:
    below = next((n for n in range(min(fragment, 2 * batch), 0, -1) if fits_batch(batch, n * instances)), None)
    above = next((n for n in range(fragment, 2 * batch // instances + 1) if fits_batch(batch, n * instances)), None)
    return [n for n in (below, above) if n]


def sample_timeout_s(timing: Timing, steps_each: float) -> float:
    """Runners return before it with what they have, so it only has to catch a frozen runner."""
    return float(max(60, math.ceil(3 * steps_each * (timing.wait_s + timing.compute_s))))
