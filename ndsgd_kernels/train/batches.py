"""Batches cut from a split that stays on the device, augmented a batch at a time."""

import math
from collections.abc import Iterator
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ndsgd_kernels as nk
from ndsgd_kernels.train.launch import World

EVALUATION_BATCH = 256

Batch = tuple[Tensor, Tensor, Tensor]


class Batches:
    """Gives (x, y, index), of which each rank gets its share."""

    def __init__(self, x: Tensor, y: Tensor, world: World, augment: bool = False) -> None:
        self.x, self.y, self.world = x.to(world.device), y.to(world.device), world
        self._crops = _crops(self.x) if augment else None

    def training(self, batch_size: int, seed: int) -> Iterator[Batch]:
        """One shuffled epoch. The remainder is spread, so the last batch is never a tiny one."""
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(self.y), generator=generator).to(self.y.device)
        views = torch.randint(2**30, (3, len(order)), generator=generator).to(order.device)
        for batch in order.tensor_split(math.ceil(len(order) / batch_size)):
            index = batch[self.world.rank :: self.world.size]
            x = self._plain(index) if self._crops is None else _pick(self._crops, index, views)
            yield _as_input(x), self.y[index], index

    def __iter__(self) -> Iterator[Batch]:
        """All samples unchanged, in a fixed order that mixes the classes."""
        order = torch.randperm(len(self.y), generator=torch.Generator().manual_seed(0))
        share = order[self.world.rank :: self.world.size].to(self.y.device)
        for index in share.split(EVALUATION_BATCH) if len(share) else ():
            yield _as_input(self._plain(index)), self.y[index], index

    def _plain(self, index: Tensor) -> Tensor:
        return self.x.movedim(1, -1).index_select(0, index).movedim(-1, 1)


def _as_input(x: Tensor) -> Tensor:
    """Pixels as floats; token numbers stay whole."""
    return x.float() if x.dtype == torch.uint8 else x


def outputs(model: nn.Module, x: Tensor) -> Tensor:
    """The model's outputs in eval mode, on the CPU."""
    device = next(chain(model.parameters(), model.buffers())).device
    with nk.evaluating(model):
        return torch.cat([model(_as_input(b.to(device))).cpu() for b in x.split(EVALUATION_BATCH)])


def _pick(crops: Tensor, index: Tensor, views: Tensor) -> Tensor:
    flip, top, left = (v % n for v, n in zip(views[:, index], crops.shape[1:4], strict=True))
    return crops[index, flip, top, left].movedim(-1, 1)


def _crops(x: Tensor) -> Tensor:
    """A view of every flip and shift by up to an eighth, as [N, 2, tops, lefts, H, W, C]."""
    height, width = x.shape[2:]
    down, across = height // 8, width // 8
    padded = F.pad(x, (across, across, down, down), mode="reflect").movedim(1, -1)
    both = torch.stack([padded, padded.flip(2)], dim=1).contiguous()
    return both.unfold(2, height, 1).unfold(3, width, 1).movedim(4, -1)
