from torch import Tensor

from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.reference.add_noise import BLOCK, gaussian

# A draw takes about 150 launches whatever its length, so neighbouring tensors share one.
VALUES_AT_ONCE = 1 << 23


def add_noise(
    tensors: list[Tensor],
    scales: list[float],
    stds: list[float],
    offsets: list[int],
    state: Tensor,
    strength: Tensor | None = None,
) -> None:
    ends = [offset + tensor.numel() for offset, tensor in zip(offsets, tensors, strict=True)]
    start, drawn = 0, state[:0]
    for place in sorted(range(len(tensors)), key=offsets.__getitem__):
        tensor, offset, end = tensors[place].detach(), offsets[place], ends[place]
        result = tensor.to(accumulator(tensor.dtype))
        if scales[place] != 1:
            result.mul_(scales[place])
        if stds[place] and end > offset:
            if end > start + len(drawn):
                reach = max(
                    end, *(other for other in (0, *ends) if other <= offset + VALUES_AT_ONCE)
                )
                start, drawn = (
                    offset,
                    gaussian(offset, reach - offset, state, VALUES_AT_ONCE // BLOCK),
                )
                if strength is not None:
                    drawn.mul_(strength)
            result.add_(drawn[offset - start : end - start].view(tensor.shape), alpha=stds[place])
        if result is not tensor:
            tensor.copy_(result)
