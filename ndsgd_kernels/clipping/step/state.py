"""What a clipper's backward and its step hooks share."""

from dataclasses import dataclass, field

import torch

from ndsgd_kernels.clipping.step.group import Group
from ndsgd_kernels.clipping.step.noise import Noise
from ndsgd_kernels.clipping.step.registry import ParameterRegistry
from ndsgd_kernels.clipping.step.settings import Settings
from ndsgd_kernels.clipping.step.tuner import Tuner


@dataclass
class State:
    registry: ParameterRegistry
    group: Group
    settings: Settings
    noise: Noise
    scaler: torch.amp.GradScaler | None
    tuner: Tuner = field(default_factory=Tuner)
    is_stepping: bool = False  # one optimizer has taken the step, and another may follow
    is_in_backward: bool = False

    @property
    def steps(self) -> int:
        return self.noise.steps + self.is_stepping

    def finish_step(self) -> None:
        if self.is_stepping:
            self.is_stepping = False
            self.noise.advance()
