"""Which parameter learns at which rate, and how the rates move."""

import math
from collections import defaultdict
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import nn

from unireid.models.towers import Branch, ImageTower, TextTower
from unireid.utils.settings import Settings


class Optimiser(Settings):
    name: Literal["adam", "adamw"] = "adamw"
    image_rate: PositiveFloat = 1e-5  # the image trunk, or its branch
    text_rate: PositiveFloat = 1e-5  # the text trunk
    new_rate: PositiveFloat = 1e-4  # heads, new necks, projections and the decoder
    decay: NonNegativeFloat = 0.02  # never on biases
    eps: PositiveFloat = 1e-8
    bias_factor: PositiveFloat = 1.0  # on the rate of the trunks' biases
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1  # as a share of the run
    stepwise: bool = False  # change the rates between epochs only

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return (torch.optim.Adam if self.name == "adam" else torch.optim.AdamW)(
            groups, eps=self.eps, fused=True
        )

    def groups(self, module: nn.Module, neck_is_trained: bool = False) -> list[dict[str, Any]]:
        """Every parameter that is not frozen falls in exactly one group.

        An image neck that an earlier run has trained is no new part, and takes its trunk's rate.
        """
        trunk_rates = {
            parameter: self.text_rate if isinstance(tower, TextTower) else self.image_rate
            for tower in module.modules()
            if isinstance(tower, ImageTower | Branch | TextTower)
            for parameter in (
                tower if neck_is_trained and not isinstance(tower, TextTower) else tower.trunk
            ).parameters()
        }
        members = defaultdict(list)
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                rate, is_bias = trunk_rates.get(parameter, self.new_rate), "bias" in name
                if is_bias and parameter in trunk_rates:
                    rate *= self.bias_factor
                members[rate, 0.0 if is_bias else self.decay].append(parameter)
        return [
            {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay}
            for (rate, decay), parameters in members.items()
        ]

    def rate_factor(self, epoch: float, epochs: int) -> float:
        """A linear rise from 0.1, then half a cosine wave down to 0."""
        done = (math.floor(epoch) if self.stepwise else epoch) / epochs
        if done < self.warmup:
            return 0.1 + 0.9 * done / self.warmup
        return (1 + math.cos(math.pi * (done - self.warmup) / (1 - self.warmup))) / 2
