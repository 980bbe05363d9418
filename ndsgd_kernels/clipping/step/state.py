from dataclasses import dataclass

import torch

from ndsgd_kernels.clipping.step.group import Group
from ndsgd_kernels.clipping.step.noise import Noise
from ndsgd_kernels.clipping.step.registry import ParameterRegistry
from ndsgd_kernels.clipping.step.settings import Settings


@dataclass
class State:
    """What a clipper's backward and its step hooks share."""

    registry: ParameterRegistry
    group: Group
    settings: Settings
    noise: Noise
    scaler: torch.amp.GradScaler | None
    is_stepping: bool = False  # one optimizer has taken the step, and another may follow

    @property
    def steps(self) -> int:
        return self.noise.steps + self.is_stepping

    def finish_step(self) -> None:
        if self.is_stepping:
            self.is_stepping = False
            self.noise.advance()
