"""Label noise for experiments. A noise matrix holds P[i, j]: how often class i is labelled j."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ndsgd_kernels.noisy_labels.places import check_labels


def noise_matrix(kind: str | Sequence[int] | Tensor, classes: int, rate: float) -> Tensor:
    """The [K, K] matrix that moves a share `rate` of the labels.

    "symmetric" moves a label to any other class, "pair" to the next, and a permutation of the
    classes moves class i to its i-th entry.
    """
    if classes < 2:
        raise ValueError(f"classes must be at least 2, got {classes}")
    if not 0 <= rate <= 1:
        raise ValueError(f"rate must be between 0 and 1, got {rate}")
    stay = torch.eye(classes, dtype=torch.float64)
    if not isinstance(kind, str):
        permutation = torch.as_tensor(kind)
        if sorted(permutation.tolist()) != list(range(classes)):
            raise ValueError(f"kind must be a permutation of 0 to {classes - 1}, got {kind}")
        move = stay[permutation.long()]
    elif kind == "symmetric":
        move = (1 - stay) / (classes - 1)
    elif kind == "pair":
        move = stay.roll(1, dims=1)
    else:
        raise ValueError(f"kind must be 'symmetric', 'pair' or a permutation, got {kind!r}")
    return (1 - rate) * stay + rate * move


def check_noise_matrix(matrix: Tensor) -> Tensor:
    """`matrix` [K, K] with its rows scaled to sum to 1. A row that is far from that raises."""
    matrix = torch.as_tensor(matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"the noise matrix must be square, got {list(matrix.shape)}")
    # Published matrices are rounded, so their rows miss 1 by a little.
    wrong = ~((matrix >= 0).all(1) & ((matrix.sum(1) - 1).abs() < 0.02))
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise ValueError(f"row {row} of the noise matrix must be non-negative and sum to 1")
    return matrix / matrix.sum(1, keepdim=True)


def corrupt_labels(
    labels: Tensor, matrix: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """A copy of `labels` [N], drawn from `matrix` [K, K].

    At one rate r for all classes, exactly ⌊rN⌋ labels move.
    """
    matrix = check_noise_matrix(matrix).double().cpu()
    device, labels = torch.as_tensor(labels).device, check_labels(labels, len(matrix)).cpu()
    moves = matrix * (1 - torch.eye(len(matrix)))
    rates = moves.sum(1)[labels]
    noisy = labels.clone()
    # Systematic sampling: each label moves with its class's rate, and the total does not vary.
    order = torch.randperm(len(labels), generator=generator)
    expected = rates[order].cumsum(0)
    if count := math.floor(expected[-1] + 1e-6):
        marks = torch.arange(count) + torch.rand(1, generator=generator, dtype=torch.float64)
        moved = order[torch.searchsorted(expected, marks.clamp(max=expected[-1]))]
        noisy[moved] = torch.multinomial(moves[labels[moved]], 1, generator=generator)[:, 0]
    return noisy.to(device)
