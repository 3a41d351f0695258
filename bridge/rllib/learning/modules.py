"""RLlib's default modules, extended to obey action masks and to scale what they see and predict.

Without masks and scaling, each computes exactly what RLlib's does. Checkpoints name these classes.
"""

from __future__ import annotations

import math
from typing import Dict

import torch
from gymnasium import spaces
from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.algorithms.dqn.default_dqn_rl_module import QF_NEXT_PREDS, QF_PREDS, QF_TARGET_NEXT_PREDS
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac import sac_learner
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from bridge.rllib.learning.catalogs import MODEL_KEY, is_scaled
from bridge.rllib.learning.encoder import MixedEncoder
from bridge.rllib.learning.scaling import RunningMoments

Columnar = Dict[str, Tensor]

# Columns of flags, one for each logit or Q-value.
LEGAL = "remote_sim_legal"
NEXT_LEGAL = "remote_sim_next_legal"
# Finite, so that an entropy is never 0 x infinity.
_ILLEGAL_LOGIT = -1e9
# Value targets move as the policy improves, so their statistics cover only about this many batches.
_VALUE_MEMORY = 10


class DefaultModule(TorchRLModule):
    """What all these modules share."""

    def setup(self) -> None:
        super().setup()
        self._add_reward_moments()

    def update_observation_scaling(self, observations: Tensor) -> None:
        """Takes in the statistics of a train batch. Target networks get them with the weights."""
        for encoder in self.modules():
            if isinstance(encoder, MixedEncoder) and next(encoder.parameters()).requires_grad:
                encoder.update_scaling(observations)

    def _add_reward_moments(self, memory: float = math.inf) -> None:
        self.reward_moments = RunningMoments((), memory) if is_scaled(self.model_config, "rewards") else None


def _masked(logits: Tensor, legal: Tensor | None, illegal: float = _ILLEGAL_LOGIT) -> Tensor:
    return logits if legal is None else torch.where(legal.reshape(logits.shape), logits, illegal)


def _legal_when_sampled(batch: Columnar) -> Tensor | None:
    """A train batch needs no column of masks, since they show in the logits that its actions were drawn from."""
    sampled = batch.get(Columns.ACTION_DIST_INPUTS)
    return None if sampled is None else sampled > _ILLEGAL_LOGIT / 2


class _ActorCritic(DefaultModule):
    """What the modules of PPO, APPO and IMPALA share: the initial weights, and masked logits."""

    def setup(self) -> None:
        super().setup()
        if self.model_config[MODEL_KEY]["is_recommended"]:
            self._initialise()

    def _initialise(self) -> None:
        """Orthogonal weights, and a policy that starts out choosing all actions alike."""
        if any(value for key, value in self.model_config.items() if key.endswith("_initializer")):
            return
        last_layers = {_layers(self.pi)[-1]: 0.01, _layers(self.vf)[-1]: 1.0}
        for layer in _layers(self):
            nn.init.orthogonal_(layer.weight, last_layers.get(layer, math.sqrt(2)))
            nn.init.zeros_(layer.bias)

    def _forward(self, batch: Columnar, **kwargs: object) -> Columnar:
        outputs: Columnar = super()._forward(batch, **kwargs)
        outputs[Columns.ACTION_DIST_INPUTS] = _masked(outputs[Columns.ACTION_DIST_INPUTS], batch.get(LEGAL))
        return outputs

    def _forward_inference(self, batch: Columnar, **kwargs: object) -> Columnar:
        outputs: Columnar = super()._forward_inference(batch, **kwargs)
        if isinstance(self.action_space, (spaces.Dict, spaces.Tuple)):
            # The likeliest action is certain. RLlib's own sum of that fails for parts of different sizes.
            outputs[Columns.ACTION_LOGP] = torch.zeros_like(outputs[Columns.ACTION_DIST_INPUTS][..., 0])
        return outputs

    def _forward_train(self, batch: Columnar, **kwargs: object) -> Columnar:
        outputs: Columnar = super()._forward_train(batch, **kwargs)
        outputs[Columns.ACTION_DIST_INPUTS] = _masked(outputs[Columns.ACTION_DIST_INPUTS], _legal_when_sampled(batch))
        return outputs


def _layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, (nn.Linear, nn.Conv2d))]


class IMPALAModule(_ActorCritic, DefaultPPOTorchRLModule):
    """For IMPALA."""


class PPOModule(_ActorCritic, DefaultPPOTorchRLModule):
    """For PPO. With scaling, its critic predicts standardized returns, and `reward_moments` are theirs."""

    def _add_reward_moments(self, memory: float = _VALUE_MEMORY) -> None:
        super()._add_reward_moments(memory)

    def compute_values(self, batch: Columnar, embeddings: Tensor | None = None) -> Tensor:
        values = super().compute_values(batch, embeddings)
        moments = self.reward_moments
        return values if moments is None else values * moments.scale() + moments.mean


class APPOModule(_ActorCritic, DefaultAPPOTorchRLModule):
    """For APPO."""

    def forward_target(self, batch: Columnar) -> Columnar:
        legal = _legal_when_sampled(batch)
        return {key: _masked(logits, legal) for key, logits in super().forward_target(batch).items()}


class DQNModule(DefaultModule, DefaultDQNTorchRLModule):
    """For DQN, which neither explores nor bootstraps from an action whose Q-value is minus infinity."""

    def compute_q_values(self, batch: Columnar) -> Columnar:
        outputs: Columnar = super().compute_q_values(batch)
        outputs[QF_PREDS] = _masked(outputs[QF_PREDS], batch.get(LEGAL), -math.inf)
        return outputs

    def _forward_train(self, batch: Columnar) -> Columnar:
        outputs: Columnar = super()._forward_train(batch)
        chooses_next = QF_NEXT_PREDS if QF_NEXT_PREDS in outputs else QF_TARGET_NEXT_PREDS
        outputs[chooses_next] = _masked(outputs[chooses_next], batch.get(NEXT_LEGAL), -math.inf)
        return outputs


class SACModule(DefaultModule, DefaultSACTorchRLModule):
    """For SAC."""

    def _forward_inference(self, batch: Columnar) -> Columnar:
        outputs: Columnar = super()._forward_inference(batch)
        outputs[Columns.ACTION_DIST_INPUTS] = _masked(outputs[Columns.ACTION_DIST_INPUTS], batch.get(LEGAL))
        return outputs

    def _forward_train(self, batch: Columnar) -> Columnar:
        outputs: Columnar = super()._forward_train(batch)
        for mask, probabilities, logarithms in (
            (LEGAL, sac_learner.ACTION_PROBS, sac_learner.ACTION_LOG_PROBS),
            (NEXT_LEGAL, sac_learner.ACTION_PROBS_NEXT, sac_learner.ACTION_LOG_PROBS_NEXT),
        ):
            if mask in batch:
                # The logits of illegal actions are never trained, so their probabilities may round to 0.
                logits = outputs[probabilities].clamp(min=1e-30).log()
                outputs[logarithms] = _masked(logits, batch[mask]).log_softmax(-1)
                outputs[probabilities] = outputs[logarithms].exp()
        return outputs
