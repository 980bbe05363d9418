"""Numbers the labels that count, for labels by sample or by token, with -100 as padding."""

from typing import Any

import torch
from torch import Tensor

IGNORE_INDEX = -100


class Places:
    """Numbers the I entries of a mask [N] or [N, T] that are true, in row-major order."""

    def __init__(self, mask: Tensor) -> None:
        self.count = int(mask.sum())
        self.numbers = (mask.flatten().cumsum(0).view_as(mask) - 1).where(mask, -1)

    def of(self, logits: Tensor, index: Any) -> Tensor:
        """The number, or -1, of each row of logits [B, K] or [B, T, K], flattened.

        `index` [B] names the samples. A batch may be padded on the right to any length.
        """
        if logits.ndim != self.numbers.ndim + 1:
            axes = "samples, classes" if self.numbers.ndim == 1 else "samples, tokens, classes"
            raise ValueError(f"logits must be [{axes}], got {list(logits.shape)}")
        if not _is_integer(index) or index.shape != logits.shape[:1]:
            raise ValueError(
                "index must hold one integer for each sample: its place in the data set"
            )
        # Checking an index on a GPU would wait for it, and index_select asserts there anyway.
        if index.is_cpu and ((index < 0) | (index >= len(self.numbers))).any():
            raise ValueError(f"index names a sample outside the {len(self.numbers)} labels")
        self.numbers = self.numbers.to(logits.device)
        numbers = self.numbers.index_select(0, index.to(logits.device).long())
        if numbers.ndim == 2:
            numbers = torch.nn.functional.pad(
                numbers, (0, logits.shape[1] - numbers.shape[1]), value=-1
            )
        return numbers.flatten()


def check_labels(labels: Tensor, classes: int | None = None, *, padded: bool = False) -> Tensor:
    """`labels` as int64 [N]. If `padded`, they may also be [N, T], and hold -100."""
    labels = torch.as_tensor(labels)
    if not _is_integer(labels) or not 1 <= labels.ndim <= 1 + padded or labels.numel() == 0:
        tokens = ", or a matrix with a column for each token" if padded else ""
        raise ValueError(f"labels must be a non-empty vector of integers{tokens}")
    labels = labels.long()
    counted = labels[labels != IGNORE_INDEX] if padded else labels
    if len(counted) == 0:
        raise ValueError(f"labels are all {IGNORE_INDEX}")
    if counted.min() < 0 or (classes is not None and counted.max() >= classes):
        raise ValueError(
            f"labels must be class numbers from 0{f' to {classes - 1}' if classes else ''}, "
            f"got {counted.min()} to {counted.max()}"
        )
    return labels


def _is_integer(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and not value.is_floating_point()
        and value.dtype is not torch.bool
    )
