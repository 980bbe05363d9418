"""Finds the few directions that real embeddings mostly vary in, for the int8 filter to read first.

Everything here is a guess from a sample. A poor guess costs time, but any orthonormal basis gives
exact results.
"""

import math

import torch
from torch import Tensor

SIZES = (16, 32, 48, 64, 96, 128)
LEAST_WIDTH, MOST_WIDTH = 64, 16_384
LEAST_ROWS = 4096
LEAST_PRODUCTS = 6e9  # in a search that makes its own basis, which takes some milliseconds
FITTED_ROWS, TRIAL_ROWS, TRIAL_QUERIES = 1024, 1024, 32


def may_repay_a_basis(x: Tensor, y: Tensor) -> bool:
    """Encoding a row costs as much as scoring it for some hundred queries."""
    rows = x.shape[-2]
    return rows >= 512 and rows * y.numel() >= LEAST_PRODUCTS and x.shape[:-2].numel() == 1


def strong_directions(
    rows: Tensor, metric: str, k: int = 10, queries: float = math.inf, share: float = 1
) -> Tensor | None:
    """A float32 basis, [D, directions], for `rows`, [M, D], or None if a search is faster without.

    That search would be for `queries` queries, and would score this `share` of their pairs.
    """
    count, width = rows.shape
    if count < LEAST_ROWS or not LEAST_WIDTH <= width <= MOST_WIDTH:
        return None
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        order = torch.randperm(LEAST_ROWS, generator=torch.Generator().manual_seed(0), device="cpu")
        chosen = order * count // LEAST_ROWS
        if not _is_lopsided(_centred(rows[chosen[:64]], metric)):
            return None
        sample = _centred(rows[chosen[: FITTED_ROWS + TRIAL_ROWS]], metric)
        sizes = [size for size in SIZES if 3 * size <= width]
        basis = _leading_directions(sample[:FITTED_ROWS], sizes[-1])
        # Each is in cycles for one pair.
        costs = {
            size: _cost(size, width, passing) + width * (3 + size / 14) / queries
            for size, passing in _shares_passing(sample[FITTED_ROWS:], basis, sizes, k / count)
        }
        size = min(costs, key=costs.__getitem__)
        if costs[size] > 0.85 * share * (width / 30 + 0.6):
            return None
        # The filter's bounds rely on this step alone.
        return torch.linalg.qr(basis[:, :size].double()).Q.float().contiguous()


def _cost(size: int, width: int, passing: float) -> float:
    return size / 26 + 0.9 + passing * (width / 12 + 20)


def _centred(rows: Tensor, metric: str) -> Tensor:
    """Finite, with features of at most 1."""
    rows = rows.float()
    if metric == "cosine":
        rows = rows / rows.norm(dim=1, keepdim=True)
    rows = rows.nan_to_num(0, 0, 0)
    rows = rows - rows.mean(0)
    return (rows / rows.abs().max()).nan_to_num(0, 0, 0)


def _is_lopsided(rows: Tensor) -> bool:
    """Between rows that spread evenly over n directions, the mean of cos² is 1 / n."""
    unit = torch.nn.functional.normalize(rows)
    squares = (unit @ unit.T).fill_diagonal_(0).square().mean().item()
    return squares - 1 / len(rows) ** 2 > 2.5 / rows.shape[1]


def _leading_directions(rows: Tensor, size: int) -> Tensor:
    """Near the first principal components, the strongest first, by subspace iteration."""
    basis = rows[:size].T
    for _ in range(2):
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    projected = rows @ basis
    return basis @ torch.linalg.eigh(projected.T @ projected).eigenvectors.flip(1)


def _shares_passing(
    rows: Tensor, basis: Tensor, sizes: list[int], wanted: float
) -> list[tuple[int, float]]:
    """For each size, the share of pairs that so many directions cannot rule out, if the share
    `wanted` are neighbours."""
    squares, projected = rows.square().sum(1), rows @ basis
    queries, others = slice(TRIAL_QUERIES), slice(TRIAL_QUERIES, None)
    own_terms = squares[others] / 2
    rank = min(1 + int(2 * wanted * len(own_terms)), len(own_terms))
    limits = (own_terms - rows[queries] @ rows[others].T).kthvalue(rank, keepdim=True).values
    shares = []
    for size in sizes:
        head = projected[:, :size]
        remainder = (squares - head.square().sum(1)).clamp(min=0).sqrt()
        both = torch.column_stack([head, remainder])
        bounds = own_terms - both[queries] @ both[others].T
        shares.append((size, (bounds <= limits).float().mean().item()))
    return shares
