"""RLlib's catalogs of model parts, with an encoder for the observations that theirs cannot take."""

from __future__ import annotations

import math
from typing import Mapping, TypedDict

import numpy as np
from gymnasium import Space, spaces
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.distribution.torch.torch_distribution import TorchDeterministic, TorchSquashedGaussian
from ray.rllib.core.models.configs import ModelConfig
from ray.rllib.models.utils import get_filter_config

from bridge.fitting import ImageShape, flat_size, image_shape, leaves
from bridge.nested import Nested
from bridge.rllib import compat
from bridge.rllib.learning.encoder import Image, MixedEncoderConfig, default_filters, shrink_factor

MODEL_KEY = "remote_sim"
ModelSettings = Mapping[str, Nested]  # RLlib's `model_config`


class ModelPlan(TypedDict):
    """What a model's config holds under `MODEL_KEY`."""

    # For each size of a flattened observation, its images as [offset, shape, whether they are bytes].
    images: dict[str, list[tuple[int, list[int], bool]]]
    is_recommended: bool


def find_images(space: Space) -> tuple[int, list[Image]]:
    """The size of a space once it is flattened, and where its images then lie."""
    images = []
    offset = 0
    for _, leaf in leaves(space):
        if shape := image_shape(leaf):
            images.append(Image(offset, shape, bool(leaf.dtype == np.uint8)))
        offset += flat_size(leaf)
    return offset, images


def is_scaled(settings: ModelSettings, what: str) -> bool:
    """Whether a model scales its "observations" or its "rewards"."""
    return bool(settings.get(f"scale_{what}", settings[MODEL_KEY]["is_recommended"]))


class _AnyObservation:
    """Keeps RLlib's own encoder wherever that can do all that is asked."""

    @classmethod
    def _get_encoder_config(
        cls, observation_space: spaces.Box, model_config_dict: ModelSettings, action_space: Space | None = None
    ) -> ModelConfig:
        settings = model_config_dict
        if settings["use_lstm"] or _suits_rllib(observation_space, settings):  # An LSTM asks again, for its input.
            return super()._get_encoder_config(observation_space, settings, action_space)  # type: ignore[misc]
        size, images = find_images(observation_space)
        if len(observation_space.shape) == 1:
            listed = settings[MODEL_KEY]["images"].get(str(size), ())
            images = [Image(offset, ImageShape(*shape), is_bytes) for offset, shape, is_bytes in listed]
        own_filters = settings["conv_filters"]
        config = MixedEncoderConfig(observation_space.shape, standardizes=is_scaled(settings, "observations"))
        for image in images:
            factor = 1 if own_filters else shrink_factor(image.shape)
            height = image.shape.height // factor
            width = image.shape.width // factor
            shape = (height, width, image.shape.before * image.shape.after)
            config.images.append(image)
            config.shrink_factors.append(factor)
            config.cnns.append(
                _stock_encoder(shape, {**settings, "conv_filters": own_filters or default_filters(height, width)})
            )
        numbers = size - sum(math.prod(image.shape) for image in images)
        # With the user's own filters, an image by itself gets what it would from RLlib: those and nothing more.
        if numbers or len(images) > 1 or not own_filters:
            config.mlp = _stock_encoder((numbers + sum(cnn.output_dims[0] for cnn in config.cnns),), settings)
        return config


def _stock_encoder(shape: tuple[int, ...], settings: ModelSettings) -> ModelConfig:
    return compat.encoder_config(spaces.Box(-1, 1, shape), dict(settings))


def _suits_rllib(space: spaces.Box, settings: ModelSettings) -> bool:
    if space.dtype not in (np.float32, np.float64):
        return False
    image = image_shape(space)
    if len(space.shape) == 3 and settings["conv_filters"] and not image:  # Only the user takes it for an image.
        return True
    if is_scaled(settings, "observations"):
        return False
    if len(space.shape) == 1:
        return str(space.shape[0]) not in settings[MODEL_KEY]["images"]
    try:
        is_channels_last = len(space.shape) == 3 and image is not None and image.before == 1
        return is_channels_last and bool(settings["conv_filters"] or get_filter_config(space.shape))
    except ValueError:  # RLlib has no filters for this size.
        return False


class AnyPPOCatalog(_AnyObservation, PPOCatalog):
    """For PPO, APPO and IMPALA."""


class AnyDQNCatalog(_AnyObservation, DQNCatalog):
    """For DQN."""


class _SquashedGaussian(TorchSquashedGaussian):
    """RLlib's own leaves the squashing out of its likeliest action, which is then not the one that was trained."""

    def to_deterministic(self) -> TorchDeterministic:
        return TorchDeterministic(loc=self.low + (self.loc.tanh() + 1) / 2 * (self.high - self.low))


class AnySACCatalog(_AnyObservation, SACCatalog):
    """For SAC."""

    def get_action_dist_cls(self, framework: str) -> type:
        stock = super().get_action_dist_cls(framework)
        return _SquashedGaussian if stock is TorchSquashedGaussian else stock
