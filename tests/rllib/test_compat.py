"""All that this package knows of RLlib's insides is in one module, and still holds."""

import ast
import copy
import inspect
import pickle
import pkgutil
from pathlib import Path

import pytest
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from bridge.rllib import compat
from bridge.rllib.autoconfig.ticket import attach_ticket, ticket_of
from tests import ROOT

RUNNERS = ["env.single_agent_env_runner:SingleAgentEnvRunner", "env.multi_agent_env_runner:MultiAgentEnvRunner"]
LEARNER = "core.learner.torch.torch_learner:TorchLearner"
# For each name under which `compat` takes an object of RLlib, the classes that this may be.
OWNERS = {
    "config": ["algorithms.algorithm_config:AlgorithmConfig"],
    "spec": ["core.rl_module.rl_module:RLModuleSpec"],
    "runner": RUNNERS,
    "multi_agent_runner": RUNNERS[1:],
    "owner": [*RUNNERS, LEARNER],
    "group": ["env.env_runner_group:EnvRunnerGroup"],
    "algorithm.learner_group": ["core.learner.learner_group:LearnerGroup"],
    "learner": [LEARNER],
    "module": ["core.rl_module.torch:TorchRLModule"],
    "Catalog": ["core.models.catalog:Catalog"],
    "flattening": ["connectors.common.flatten_observations:FlattenObservations"],
    "connector": ["connectors.env_to_module:MeanStdFilter"],
}
# These are this package's own, or a named tuple's.
NOT_RLLIBS = {"_blocking", "_replace", "_asdict", "_connect", "_reset"}


def private_attributes(file):
    for node in ast.walk(ast.parse(Path(file).read_text())):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
            yield ast.unparse(node.value), node.attr, isinstance(node.ctx, ast.Store)


def has(kind, name):
    """Whether a class has an attribute, or sets it on its instances."""
    files = {inspect.getfile(base) for base in kind.__mro__ if base.__module__.startswith("ray.")}
    return hasattr(kind, name) or any(("self", name, True) in private_attributes(file) for file in files)


def test_each_private_name_and_each_patched_one_still_exists():
    used = {
        (f"ray.rllib.{kind}", name) for owner, name, _ in private_attributes(compat.__file__) for kind in OWNERS[owner]
    }
    for listed in (compat.OVERRIDDEN, compat.WRAPPED, compat.REPLACED):
        used.update((kind, name) for kind, names in listed.items() for name in names)
    assert len(used) > 50
    assert [(kind, name) for kind, name in sorted(used) if not has(pkgutil.resolve_name(kind), name)] == []
    assert all(hasattr(AlgorithmConfig(), name) for name in compat.MODEL_ATTRIBUTES)


def test_no_other_module_uses_a_private_name():
    files = [file for file in (ROOT / "bridge/rllib").rglob("*.py") if file.name != "compat.py"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own.update(name for file in files for owner, name, is_set in private_attributes(file) if is_set and owner == "self")
    allowed = own.union(NOT_RLLIBS, *compat.OVERRIDDEN.values())
    assert {
        (file.name, name) for file in files for _, name, _ in private_attributes(file) if name not in allowed
    } == set()
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("ray")]
    assert [node.module for node in imports if "._" in node.module or node.names[0].name.startswith("_")] == []


@pytest.mark.parametrize(
    ("carry", "kept"), [(copy.deepcopy, "abc"), (lambda config: pickle.loads(pickle.dumps(config)), "")]
)
def test_the_scalers_ticket_follows_a_copy_but_is_never_stored(carry, kept):
    config = AlgorithmConfig()
    attach_ticket(config, "abc")
    assert ticket_of(carry(config.copy())) == kept
