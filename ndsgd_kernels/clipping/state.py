from dataclasses import dataclass, field

import torch

from ndsgd_kernels.clipping.group import Group
from ndsgd_kernels.clipping.noise import Noise
from ndsgd_kernels.clipping.roster import Roster
from ndsgd_kernels.clipping.settings import Settings


@dataclass
class State:
    """What a clipper's backward and its step hooks share."""

    roster: Roster
    group: Group
    settings: Settings
    noise: Noise
    scaler: torch.amp.GradScaler | None
    stepped: set[int] = field(default_factory=set)  # optimizers that have taken the current step

    def finish_step(self) -> None:
        if self.stepped:
            self.stepped.clear()
            self.noise.advance()
