"""Carries the ticket of a scaled Deployment from `autoconfigure` to the algorithm that scales it back.

The ticket means something only in the process that made it. So it follows copies of a config, but no pickle of one.
"""

from __future__ import annotations

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

_ATTRIBUTE = "_remote_sim_ticket"


class _Ticket(str):
    """A text that is empty once it has been pickled."""

    def __deepcopy__(self, memo: object) -> _Ticket:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[type[str], tuple[()]]:
        return str, ()


def attach_ticket(config: AlgorithmConfig, ticket: str) -> None:
    """Gives a config the ticket that `replicas.begin` returned."""
    setattr(config, _ATTRIBUTE, _Ticket(ticket))


def ticket_of(config: AlgorithmConfig) -> str:
    """A config's ticket. It is empty if this process has scaled nothing for it."""
    return str(getattr(config, _ATTRIBUTE, ""))
