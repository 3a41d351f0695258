"""How many instances the recommended config is made for. It imports no Ray, so they can start while that loads."""

from __future__ import annotations

import math

from gymnasium import Space

from bridge import fitting
from bridge.rllib.sampling.instance_count import USUAL_PASS_S, Timing, computable
from bridge.settings import Settings
from bridge.survey import Survey
from sim_protocol import resources
from sim_protocol.spaces import Spaces
from sim_protocol.spaces.conform import ARRAY_SPACES

# About what one process samples and learns from in a second. More instances would bring fewer updates, no sooner.
_STEPS_PER_SECOND = 3200
_STEPS_PER_SECOND_WITH_IMAGES = 1600
_USUAL_STEP_S = 0.02
_MOST_INSTANCES = 256
_MOST_PROVIDED = 1024


def array_leaves(real: Spaces) -> list[Space]:
    """The leaves of the observation that a model sees."""
    return [leaf for _, leaf in fitting.leaves(real.observation) if isinstance(leaf, ARRAY_SPACES)]


def has_images(real: Spaces) -> bool:
    """Whether some leaf of the observation is an image."""
    return any(map(fitting.image_shape, array_leaves(real)))


def worthwhile_instances(real: Spaces, step_s: float | None) -> int:
    """The instances that are worth starting where the user has not said how many there are."""
    pace = _STEPS_PER_SECOND_WITH_IMAGES if has_images(real) else _STEPS_PER_SECOND
    # The probe's few steps are a rough guide, so only clearly slower ones count.
    factor = max(math.floor((step_s or 0) / _USUAL_STEP_S), 1)
    return min(round(pace * _USUAL_STEP_S) * factor, _MOST_INSTANCES)


def memory_room(survey: Survey) -> int:
    """How many instances half of this machine's free memory holds."""
    description = survey.description
    each = max(description.process_memory_bytes, 8 << 20) / max(description.per_process, 1)
    return int(resources.free_memory_bytes() / 2 / each)


def expected_instances(settings: Settings, survey: Survey) -> int:
    """How many instances a run without settings will probably begin with, as far as that is safe to say."""
    if survey.times is None or settings.lockstep:
        return 0
    limits = [worthwhile_instances(Spaces.unpack(survey.description.spaces), None), settings.max_instances or math.inf]
    if survey.is_owned:
        timing = Timing(survey.times.wait_s, survey.times.cpu_s, 0.0, USUAL_PASS_S)
        limits += [memory_room(survey), computable(timing, resources.granted_cpus())]
    return int(min(limits))


def evaluation_instances(settings: Settings, survey: Survey) -> int:
    """How many instances `evaluate` asks for: all that the user has provided, or as many as this machine serves."""
    if settings.max_instances:
        return settings.max_instances
    if not survey.is_owned:
        capacity = sum(beat.load.capacity for beat in survey.heartbeats)
        return min(max(capacity, 1), _MOST_PROVIDED)
    step_s = survey.times.wait_s if survey.times else _USUAL_STEP_S
    limits: list[float] = [worthwhile_instances(Spaces.unpack(survey.description.spaces), step_s), memory_room(survey)]
    cpu_s = survey.times.cpu_s if survey.times else step_s
    limits.append(computable(Timing(step_s, cpu_s, 0.0, USUAL_PASS_S), resources.granted_cpus()))
    return max(int(min(limits)), 1)
