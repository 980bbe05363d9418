"""Groups that take each sample independently."""

from collections.abc import Iterator

import torch
from torch.utils.data import Sampler

from ndsgd_kernels.clipping.step.settings import checked


class PoissonSampler(Sampler[list[int]]):
    """Index lists that hold each of `samples` with probability expected_group_size / samples.

    Use it as a DataLoader's `sampler` with `batch_size=None` over a data set that can be indexed by
    a list, such as a TensorDataset, or as `batch_sampler`. A list may be empty, which torch's
    default `collate_fn` refuses; pass `skip_empty=True` with `batch_sampler`.
    """

    def __init__(
        self,
        samples: int,
        expected_group_size: float,
        generator: torch.Generator | None = None,
        skip_empty: bool = False,
    ) -> None:
        if checked("expected_group_size", expected_group_size, positive=True) > samples:
            raise ValueError(f"expected_group_size must be at most samples ({samples})")
        self.samples, self.expected_group_size = samples, expected_group_size
        self.generator, self.skip_empty = generator, skip_empty

    def __len__(self) -> int:
        return round(self.samples / self.expected_group_size)

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(len(self)):
            if (indices := self._draw()) or not self.skip_empty:
                yield indices

    def _draw(self) -> list[int]:
        """The gaps between members are geometric, so a Group costs its own size, not the set's."""
        rate = self.expected_group_size / self.samples
        if rate == 1:
            return list(range(self.samples))
        indices = [-1]
        while indices[-1] < self.samples:
            gaps = torch.empty(int(self.expected_group_size) + 16, dtype=torch.float64)
            gaps.geometric_(rate, generator=self.generator)
            indices += (gaps.cumsum(0) + indices[-1]).long().tolist()
        return [index for index in indices[1:] if index < self.samples]
