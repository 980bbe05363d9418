"""The memory layouts that the GPU kernels read and write in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

ROW_MAJOR = (1, 1)


def transposition(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int] | None:
    """(rows, columns) if the layout is dense row-major [..., rows, columns] with those two swapped.

    That covers transposed matrices, channels_last and per-sample convolution gradients.
    """
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if steps and steps[-1] == size * stride:
            sizes[-1], steps[-1] = sizes[-1] * size, stride
        else:
            sizes.append(size)
            steps.append(stride)
    if steps in ([], [1]):
        return ROW_MAJOR
    if len(sizes) < 2:
        return None
    rows, columns = sizes[-2:]
    return (rows, columns) if steps in ([1, rows], [rows * columns, 1, rows]) else None


@contextmanager
def in_place(tensors: list[Tensor]) -> Iterator[list[tuple[Tensor, tuple[int, int]]]]:
    """Each tensor and its `transposition`. One without is copied, and written back at the end."""
    targets = []
    for tensor in tensors:
        swap = ROW_MAJOR if tensor.is_contiguous() else transposition(tensor.shape, tensor.stride())
        targets.append((tensor, swap) if swap else (tensor.contiguous(), ROW_MAJOR))
    yield targets
    for tensor, (target, _) in zip(tensors, targets, strict=True):
        if target is not tensor:
            tensor.detach().copy_(target)
