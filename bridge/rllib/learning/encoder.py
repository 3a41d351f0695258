"""An encoder for any mix of vectors and images, built from RLlib's own layers.

Its input is one array for each row: an image by itself, or every leaf of an observation end to end.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT, Encoder
from ray.rllib.core.models.configs import CNNEncoderConfig, MLPEncoderConfig, ModelConfig
from ray.rllib.core.models.torch.base import TorchModel
from torch import Tensor, nn

from bridge.fitting import ImageShape
from bridge.rllib.learning.scaling import Standardizer

# Larger images are averaged down first, since the cost of a convolution grows with its area.
_LONGEST_SIDE = 128
_ROWS_FOR_IMAGE_STATISTICS = 64


class Image(NamedTuple):
    """Where an image lies in a flat row."""

    offset: int
    shape: ImageShape
    is_bytes: bool

    @property
    def end(self) -> int:
        """Where the next part of the row begins."""
        return self.offset + math.prod(self.shape)


def shrink_factor(shape: ImageShape) -> int:
    """By how much each side of an image is averaged down before the default filters."""
    return min(math.ceil(max(shape.height, shape.width) / _LONGEST_SIDE), shape.height, shape.width)


def default_filters(height: int, width: int) -> list[list[int | str | list[int]]]:
    """Convolutions that bring an image of any size down to about 6 x 6, as RLlib's `conv_filters`."""
    if max(height, width) < 16:  # A grid, in which every cell counts.
        return [[16, [2, 2], 1, "valid"], [32, [2, 2], 1, "valid"]] if min(height, width) > 2 else [[16, [1, 1], 1]]
    stride = 4 if min(height, width) >= 32 else 2
    filters: list[list[int | str | list[int]]] = [[16, [stride, stride], stride]]
    side = math.ceil(max(height, width) / stride)
    while side > 7:
        filters.append([32, [3, 3], 2])
        side = math.ceil(side / 2)
    return filters


@dataclass
class MixedEncoderConfig(ModelConfig):
    """Each image passes its own CNN. Their outputs and the other numbers then pass `mlp`, if there is one."""

    images: list[Image] = field(default_factory=list)
    shrink_factors: list[int] = field(default_factory=list)
    cnns: list[CNNEncoderConfig] = field(default_factory=list)
    mlp: MLPEncoderConfig | None = None
    standardizes: bool = False

    @property
    def output_dims(self) -> tuple[int, ...]:
        return tuple((self.mlp or self.cnns[0]).output_dims)

    def build(self, framework: str = "torch") -> MixedEncoder:
        return MixedEncoder(self)


class MixedEncoder(TorchModel, Encoder):
    """The encoder that a `MixedEncoderConfig` describes."""

    def __init__(self, config: MixedEncoderConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)
        starts = [0, *(image.end for image in config.images)]
        ends = [*(image.offset for image in config.images), math.prod(config.input_dims)]
        self._vector_spans = [slice(start, end) for start, end in zip(starts, ends) if end > start]
        widths = [cnn.input_dims[-1] for cnn in config.cnns]
        if self._vector_spans:
            widths.append(sum(span.stop - span.start for span in self._vector_spans))
        self.standardizers = nn.ModuleList(Standardizer(width) for width in widths if config.standardizes)
        self.cnns = nn.ModuleList(cnn.build("torch") for cnn in config.cnns)
        self.mlp = config.mlp.build("torch") if config.mlp else None

    def update_scaling(self, observations: Tensor) -> None:
        """Takes in the statistics of a batch."""
        if not self.standardizers:
            return
        rows = observations.reshape(-1, math.prod(self.config.input_dims))
        # Every pixel is a sample of its channel, so a few rows are enough.
        some = rows[:: math.ceil(len(rows) / _ROWS_FOR_IMAGE_STATISTICS)]
        for standardizer, part in zip(self.standardizers, [*self._images(some), *self._vector(rows)]):
            standardizer.update(part)

    def _images(self, rows: Tensor) -> list[Tensor]:
        """Each image as floats, with its channels last."""
        found = []
        for image, factor in zip(self.config.images, self.config.shrink_factors):
            pixels = rows[:, image.offset : image.end].reshape(-1, *image.shape)
            pixels = pixels.permute(0, 2, 3, 1, 4).flatten(3).float()
            if factor > 1:
                pixels = nn.functional.avg_pool2d(pixels.permute(0, 3, 1, 2), factor).permute(0, 2, 3, 1)
            found.append(pixels / 255 if image.is_bytes and not self.standardizers else pixels)
        return found

    def _vector(self, rows: Tensor) -> list[Tensor]:
        """All numbers outside the images, if there are any."""
        if not self.config.images:
            return [rows.float()]
        return [torch.cat([rows[:, span] for span in self._vector_spans], 1).float()] if self._vector_spans else []

    def _forward(self, inputs: dict[str, Tensor], **kwargs: object) -> dict[str, Tensor]:
        rows = inputs[Columns.OBS].flatten(1)
        parts = [*self._images(rows), *self._vector(rows)]
        for index, standardizer in enumerate(self.standardizers):
            parts[index] = standardizer(parts[index])
        for index, cnn in enumerate(self.cnns):
            parts[index] = cnn({Columns.OBS: parts[index]})[ENCODER_OUT]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return self.mlp({Columns.OBS: features}) if self.mlp else {ENCODER_OUT: features}
