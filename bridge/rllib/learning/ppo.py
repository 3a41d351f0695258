"""The PPO learner of the recommended config. Checkpoints name this class.

It differs from RLlib's in three ways. Observations and value targets are standardized. An SGD step
skips RLlib's bookkeeping, which takes most of its time for a small model. And simulators may go on
between the steps, so part of a batch comes from the previous weights. The loss therefore clips
against the weights at the start of the update, and weights each row by how likely those make its
action (Hilton, Cobbe and Schulman, "Batch size-invariance for policy optimization", 2021).
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Callable

import torch
import tree
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo import ppo as names
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.learner import ENTROPY_KEY, POLICY_LOSS_KEY, VF_LOSS_KEY
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.evaluation.postprocessing import Postprocessing
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from torch import Tensor

from bridge.nested import Nested, Results
from bridge.rllib import compat
from bridge.rllib.learning.adam import FlatAdam
from bridge.rllib.learning.advantages import train_batch
from bridge.rllib.learning.modules import Columnar, DefaultModule
from bridge.rllib.recording.base import Chunk
from sim_protocol.errors import DivergenceError

_STARTING_LOGP = "starting_logp"
_MOST_WEIGHT = 2.0
# An update ends early once it has moved the policy this many times `kl_target`.
_KL_LIMIT = 3.0
_VALUES_IN_PASS = 1 << 21


class QuickPPOLearner(PPOTorchLearner):
    """PPO with scaling and quick SGD steps."""

    # Lets a runner in this process keep its simulators busy. It is called many times in an update.
    meanwhile: Callable[[], None] = staticmethod(lambda: None)
    _rewarded: frozenset[str] = frozenset()  # the modules that have met a reward other than 0

    @property
    def _is_quick(self) -> bool:
        """Whether nothing is set that needs RLlib's own SGD step."""
        config = self.config
        extras = (compat.has_optimizer_extras(config), config.torch_compile_learner)
        clips_by_norm = not config.grad_clip or config.grad_clip_by == "global_norm"
        is_stock_module = all(isinstance(module.unwrapped(), DefaultModule) for module in self.module.values())
        return config.num_learners <= 1 and clips_by_norm and is_stock_module and not any(extras)

    def configure_optimizers_for_module(self, module_id: str, config: PPOConfig) -> None:
        if not self._is_quick:
            return super().configure_optimizers_for_module(module_id, config)
        parameters = self.get_parameters(self.module[module_id])
        optimizer = FlatAdam(parameters, config.grad_clip)
        self.register_optimizer(
            module_id=module_id, optimizer=optimizer, params=parameters, lr_or_lr_schedule=config.lr
        )
        return None

    def update(self, **arguments: Nested) -> Results:
        """Learns from one train batch, and returns the metrics."""
        data = arguments.get("training_data")
        if not self._is_quick or data is None or data.data_iterators:
            return super().update(**arguments)
        data.solve_refs()
        batch = self._make_batch_if_necessary(data)
        for module_id, rows in list(batch.policy_batches.items()):
            if not (len(rows) and self.should_module_be_updated(module_id, batch)):
                del batch.policy_batches[module_id]
        timesteps = arguments.get("timesteps") or {}
        compat.count_update(self)
        self.before_gradient_based_update(timesteps=timesteps)
        compat.log_off_policyness(self, batch.policy_batches)
        for module_id, rows in batch.policy_batches.items():
            if rows[Columns.REWARDS].any():
                self._rewarded |= {module_id}
            if module_id in self._rewarded:
                self._learn(module_id, rows, arguments.get("num_epochs", 1), arguments.get("minibatch_size"))
            else:
                # The advantages are only the critic's noise. Following them would end the search for a reward.
                self._only_measure(module_id, rows)
        compat.log_steps_trained(self, batch)
        self.after_gradient_based_update(timesteps=timesteps)
        self.meanwhile()
        return self.metrics.reduce()

    @torch.no_grad()
    def _only_measure(self, module_id: str, rows: SampleBatch) -> None:
        """Logs the losses of a few rows, and leaves the weights alone."""
        config = self.config.get_config_for_module(module_id)
        columns = _columns(rows)
        some = _take(columns, slice(config.minibatch_size))
        loss, figures = self._loss(module_id, config, some, compat.forward_train(self.module[module_id], some))
        self.metrics.log_dict({**figures(), self.TOTAL_LOSS_KEY: loss.item()}, key=module_id, window=1)

    def _learn(self, module_id: str, rows: SampleBatch, epochs: int, minibatch_size: int | None) -> None:
        module = self.module[module_id]
        config = self.config.get_config_for_module(module_id)
        optimizer = self.get_optimizer(module_id)
        columns = _columns(rows)
        count = len(columns[_STARTING_LOGP])  # of steps, or of sequences for a recurrent module
        parts = min(max(round(columns[_STARTING_LOGP].numel() / (minibatch_size or math.inf)), 1), count)
        module.train()
        for _ in range(epochs):
            order = torch.randperm(count) if config.shuffle_batch_per_epoch else torch.arange(count)
            for chosen in order.tensor_split(parts):
                minibatch = _take(columns, chosen)
                loss, figures = self._loss(module_id, config, minibatch, compat.forward_train(module, minibatch))
                self.meanwhile()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                self.meanwhile()
            if not config.use_kl_loss and figures()[names.LEARNER_RESULTS_KL_KEY] > _KL_LIMIT * config.kl_target:
                break
        if not math.isfinite(optimizer.gradient_norm):
            raise DivergenceError(
                f"training diverged: the loss is {loss.item():.3g}, with no finite gradient. Lower `lr`"
            )
        last = {self.TOTAL_LOSS_KEY: loss.item(), "gradients_default_optimizer_global_norm": optimizer.gradient_norm}
        self.metrics.log_dict({**figures(), **last}, key=module_id, window=1)

    def _make_batch_if_necessary(self, training_data: TrainingData) -> MultiAgentBatch:
        config = self.config
        needs_connectors = (
            not compat.is_stock_pipeline(compat.learner_connector(self))
            or not config.episodes_to_numpy
            or self.module.is_stateful()
        )
        if needs_connectors or not training_data.episodes or not self._is_quick:
            batch = super()._make_batch_if_necessary(training_data)
        else:
            batch = self._batch_from_columns(training_data.episodes)
        for module_id, rows in batch.policy_batches.items():
            if len(rows) and self.should_module_be_updated(module_id, batch):
                self._prepare(self.module[module_id].unwrapped(), rows)
        return batch

    def _batch_from_columns(self, episodes: list[Chunk]) -> MultiAgentBatch:
        by_module = defaultdict(list)
        for chunk in ConnectorV2.single_agent_episode_iterator(episodes, agents_that_stepped_only=False):
            if len(chunk):
                by_module[chunk.module_id or DEFAULT_MODULE_ID].append(chunk)
        batches = {}
        for module_id, chunks in by_module.items():
            module = self.module[module_id]
            config = self.config.get_config_for_module(module_id)

            def values(observations: Tensor, module: DefaultModule = module) -> Tensor:
                return self._in_parts(module.compute_values, {Columns.OBS: observations})

            batches[module_id] = SampleBatch(
                train_batch(chunks, values, config.gamma, config.lambda_, compat.device(self))
            )
        return MultiAgentBatch(batches, env_steps=sum(map(len, episodes)))

    @torch.no_grad()
    def _prepare(self, module: DefaultModule, rows: SampleBatch) -> None:
        """Updates the module's scaling, and then notes how likely it now makes each action."""
        real = rows.get(Columns.LOSS_MASK, slice(None))  # The other rows are padding.
        if isinstance(module, DefaultModule):
            module.update_observation_scaling(rows[Columns.OBS][real])
            if module.reward_moments is not None:
                module.reward_moments.update(rows[Postprocessing.VALUE_TARGETS][real].reshape(-1))

        def logp(part: Columnar) -> Tensor:
            logits = compat.forward_train(module, part)[Columns.ACTION_DIST_INPUTS]
            return module.get_train_action_dist_cls().from_logits(logits).logp(part[Columns.ACTIONS])

        columns = _columns(rows)
        rows[_STARTING_LOGP] = self._in_parts(logp, columns)
        weights = (rows[_STARTING_LOGP] - rows[Columns.ACTION_LOGP]).exp().clamp(max=_MOST_WEIGHT)
        rows[Postprocessing.ADVANTAGES] = rows[Postprocessing.ADVANTAGES] * weights

    @torch.no_grad()
    def _in_parts(self, compute: Callable[[Columnar], Tensor], columns: Columnar) -> Tensor:
        """A whole batch of images would take too much memory at once, and keep the simulators waiting."""
        observations = tree.flatten(columns[Columns.OBS])
        size = max(_VALUES_IN_PASS // sum(leaf[0].numel() for leaf in observations), 1)
        outputs = []
        for start in range(0, len(observations[0]), size):
            outputs.append(compute(_take(columns, slice(start, start + size))))
            self.meanwhile()
        return torch.cat(outputs)

    def compute_loss_for_module(
        self, *, module_id: str, config: PPOConfig, batch: Columnar, fwd_out: Columnar
    ) -> Tensor:
        loss, figures = self._loss(module_id, config, batch, fwd_out)
        self.metrics.log_dict(figures(), key=module_id, window=1)
        return loss

    def _loss(
        self, module_id: str, config: PPOConfig, batch: Columnar, outputs: Columnar
    ) -> tuple[Tensor, Callable[[], dict[str, float]]]:
        """The loss, and a function that gives its metrics, which only the last steps need."""
        module = self.module[module_id].unwrapped()
        real = batch.get(Columns.LOSS_MASK)

        def mean(values: Tensor) -> Tensor:
            return values.mean() if real is None else values[real].mean()

        policy = module.get_train_action_dist_cls().from_logits(outputs[Columns.ACTION_DIST_INPUTS])
        log_ratio = policy.logp(batch[Columns.ACTIONS]) - batch[_STARTING_LOGP]
        ratio = log_ratio.exp()
        advantages = batch[Postprocessing.ADVANTAGES]
        clipped_ratio = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
        policy_loss = -mean(torch.min(advantages * ratio, advantages * clipped_ratio))
        entropy = mean(policy.entropy())
        loss = policy_loss - self.entropy_coeff_schedulers_per_module[module_id].get_current_value() * entropy

        moments = getattr(module, "reward_moments", None)
        scale = 1.0 if moments is None else moments.scale()
        targets = batch[Postprocessing.VALUE_TARGETS]
        errors = (module.compute_values(batch, embeddings=outputs.get(Columns.EMBEDDINGS)) - targets) / scale
        value_loss = mean(errors.square().clamp(max=config.vf_clip_param))
        if config.use_critic:
            loss = loss + config.vf_loss_coeff * value_loss
        if config.use_kl_loss:
            sampled = module.get_exploration_action_dist_cls().from_logits(batch[Columns.ACTION_DIST_INPUTS])
            divergence = mean(sampled.kl(policy))
            loss = loss + self.curr_kl_coeffs_per_module[module_id] * divergence

        @torch.no_grad()
        def figures() -> dict[str, float]:
            unexplained = mean((errors - mean(errors)).square()) / mean(((targets - mean(targets)) / scale).square())
            return {
                POLICY_LOSS_KEY: policy_loss.item(),
                VF_LOSS_KEY: value_loss.item(),
                ENTROPY_KEY: entropy.item(),
                names.LEARNER_RESULTS_VF_EXPLAINED_VAR_KEY: max(-1.0, 1 - unexplained.item()),
                names.LEARNER_RESULTS_KL_KEY: (
                    divergence if config.use_kl_loss else mean(ratio - 1 - log_ratio)
                ).item(),
            }

        return loss, figures


def _columns(rows: SampleBatch) -> Columnar:
    """The columns that rows can be taken from. Infos are not tensors."""
    return {key: column for key, column in rows.items() if key != Columns.INFOS}


def _take(columns: Columnar, rows: Tensor | slice) -> Columnar:
    return {
        key: column[rows] if isinstance(column, Tensor) else tree.map_structure(lambda leaf: leaf[rows], column)
        for key, column in columns.items()
    }
