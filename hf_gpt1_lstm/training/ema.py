"""An exponential moving average (EMA) of the weights, which usually validates better than the weights themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

EMA_INTERVAL_STEPS = 8  # a shorter interval costs time and does not improve the average
EMA_TIME_CONSTANT = 0.1  # the fraction of the run over which the contribution of old weights decays to 1/e


@dataclass
class ExponentialMovingAverage:
    parameters: list[Tensor]
    start_progress: float | None  # None disables averaging
    averages: list[Tensor] = field(default_factory=list)
    progress: float = 0.0  # at the latest update

    @torch.no_grad()
    def update(self, progress: float) -> None:
        if self.start_progress is None or progress < self.start_progress:
            return
        if not self.averages:
            self.averages = [parameter.detach().clone() for parameter in self.parameters]
        for average, parameter in zip(self.averages, self.parameters, strict=True):
            average.lerp_(parameter, min((progress - self.progress) / EMA_TIME_CONSTANT, 1.0))
        self.progress = progress

    @contextmanager
    def use_averages(self) -> Iterator[None]:
        """Inside the block the parameters hold the averages, if averaging has started."""
        self._swap_parameters()
        try:
            yield
        finally:
            self._swap_parameters()

    @torch.no_grad()
    def _swap_parameters(self) -> None:
        # In place, because cuDNN's recurrent weights are views of one flat buffer.
        for average, parameter in zip(self.averages, self.parameters, strict=False):
            previous_value = parameter.clone()
            parameter.copy_(average)
            average.copy_(previous_value)
