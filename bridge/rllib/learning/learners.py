"""RLlib's learners for APPO, IMPALA, DQN and SAC, with scaled observations and rewards. Checkpoints name them."""

from __future__ import annotations

import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.core.columns import Columns
from torch import Tensor

from bridge.rllib.learning.modules import Columnar, DefaultModule


class _Scaling:
    """Updates a module's statistics from each batch, and divides rewards by their root mean square."""

    # What the root mean square of the rewards becomes.
    reward_size = 1.0

    def compute_loss_for_module(
        self, *, module_id: str, config: AlgorithmConfig, batch: Columnar, fwd_out: Columnar
    ) -> Tensor:
        module = self.module[module_id].unwrapped()  # type: ignore[attr-defined]
        if isinstance(module, DefaultModule):
            real = batch.get(Columns.LOSS_MASK, slice(None))  # The other rows are padding.
            module.update_observation_scaling(batch[Columns.OBS][real])
            if (moments := module.reward_moments) is not None:
                moments.update(batch[Columns.REWARDS][real].reshape(-1))
                size = torch.hypot(moments.mean, moments.scale()) / self.reward_size
                batch = {**batch, Columns.REWARDS: batch[Columns.REWARDS] / size}
        return super().compute_loss_for_module(  # type: ignore[misc]
            module_id=module_id, config=config, batch=batch, fwd_out=fwd_out
        )


class ScalingAPPOLearner(_Scaling, APPOTorchLearner):
    """For APPO."""

    reward_size = 0.1


class ScalingIMPALALearner(_Scaling, IMPALATorchLearner):
    """For IMPALA."""

    reward_size = 0.1


class ScalingDQNLearner(_Scaling, DQNTorchLearner):
    """For DQN."""


class ScalingSACLearner(_Scaling, SACTorchLearner):
    """For SAC."""
