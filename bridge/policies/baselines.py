"""What a trained policy is compared with: random actions, and a controller of the user's own."""

from __future__ import annotations

import copy
import inspect
import pkgutil
import traceback
from typing import Callable, Sequence

from bridge.nested import Nested
from bridge.policies.actor import Actions, Actor, actions_for
from bridge.pool.events import Result
from bridge.tools.random_actions import random_action
from sim_protocol.errors import ConfigError, RemoteSimError
from sim_protocol.spaces import Spaces, of_actors

# Seeded as the simulator is, the actions would repeat its own random numbers.
_SEED_OFFSET = 2**64


class RandomActor(Actor):
    """Draws legal actions at random. The same seed gives the same draws."""

    def __init__(self, *, obeys_masks: bool) -> None:
        self._obeys_masks = obeys_masks

    def prepare(self, spaces: Spaces, slots: int) -> None:
        self._spaces = [
            Spaces(spaces.observation, copy.deepcopy(spaces.action), spaces.multi_agent) for _ in range(slots)
        ]

    def begin(self, slot: int, seed: int) -> None:
        self._spaces[slot].action.seed(seed + _SEED_OFFSET)

    def act(self, results: Sequence[Result]) -> Actions:
        drawn = [random_action(self._spaces[own.slot], own.value(), obeys_masks=self._obeys_masks) for own in results]
        return actions_for(results, drawn)


class Controller(Actor):
    """A function from an observation to an action, or a class of which each episode gets an instance to call.

    It is also given the info, if it has a parameter named `info`.

    Args:
        name: as `module:function`, or `module:Class`.

    Raises:
        ConfigError: if that cannot be imported, or cannot be called.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        module, _, attribute = name.rpartition(":")
        if module.endswith(".py"):
            module = module[: -len(".py")].replace("/", ".").replace("\\", ".").lstrip(".")
        try:
            found = pkgutil.resolve_name(f"{module}:{attribute}")
        except Exception as error:  # Importing it runs the user's code.
            raise ConfigError(f"the controller {name} cannot be imported: {type(error).__name__}: {error}") from None
        self._is_class = inspect.isclass(found)
        if not callable(found) or (self._is_class and not any("__call__" in vars(kind) for kind in found.__mro__)):
            raise ConfigError(f"the controller {name} must be a function, or a class with a `__call__` method")
        self._found: Callable[..., Nested] = found
        self._takes_info = "info" in inspect.signature(found.__call__ if self._is_class else found).parameters

    def prepare(self, spaces: Spaces, slots: int) -> None:
        self._is_multi_agent = spaces.multi_agent
        self._functions = [self._found] * slots

    def begin(self, slot: int, seed: int) -> None:
        if self._is_class:
            self._functions[slot] = self._call(self._found)

    def act(self, results: Sequence[Result]) -> Actions:
        actions = []
        for result in results:
            value = result.value()
            observation = of_actors(value) if self._is_multi_agent else value[0]
            keywords = {"info": value[4] or {}} if self._takes_info else {}
            actions.append(self._call(self._functions[result.slot], observation, **keywords))
        return actions_for(results, actions)

    def _call(self, function: Callable[..., Nested], *args: Nested, **kwargs: Nested) -> Nested:
        try:
            return function(*args, **kwargs)
        except Exception:
            raise RemoteSimError(f"the controller failed:\n{traceback.format_exc().rstrip()}") from None
