"""Finds the few directions that real embeddings mostly vary in, for the filters to read first.

Everything here is a guess from a sample. A poor guess costs time, but any orthonormal basis gives
exact results.
"""

import math

import torch
from torch import Tensor

SIZES = (16, 32, 64, 96, 128, 160, 192)
LEAST_WIDTH, MOST_WIDTH = 64, 8192
LEAST_ROWS = 4096
LEAST_PRODUCTS = 6e9  # in a search that makes its own basis, which takes some milliseconds
MANY_PRODUCTS = 1e11  # which repay a larger sample, and more directions
TRIAL_ROWS, TRIAL_QUERIES = 1024, 32


def may_repay_a_basis(x: Tensor, y: Tensor) -> bool:
    """Encoding a row costs as much as scoring it for some hundred queries."""
    *sets, rows, width = x.shape
    return rows >= 512 and rows * y.shape[-2] * width >= LEAST_PRODUCTS and math.prod(sets) == 1


def strong_directions(
    rows: Tensor, metric: str, k: int = 10, queries: float = math.inf, is_self: bool = False
) -> Tensor | None:
    """A float32 basis, [D, directions], for `rows`, [M, D], or None if a search is faster without.

    By default it is for an index, whose encoding any number of queries share.
    """
    count, width = rows.shape
    if count < LEAST_ROWS or not LEAST_WIDTH <= width <= MOST_WIDTH:
        return None
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        order = torch.randperm(LEAST_ROWS, generator=torch.Generator().manual_seed(0), device="cpu")
        chosen = order * count // LEAST_ROWS
        if not _is_lopsided(_centred(rows[chosen[:64]], metric)):
            return None
        fitted, most = (3072, 192) if queries * count * width >= MANY_PRODUCTS else (512, 96)
        sample = _centred(rows[chosen[: fitted + TRIAL_ROWS]], metric)
        sizes = [size for size in SIZES if size <= min(most, width / 2)]
        basis = _leading_directions(sample[:fitted], sizes[-1])
        passing = _shares_passing(sample[fitted:], basis, sizes, k / count)
        uses_codes = queries == math.inf or metric == "inner_product"
        cycles = _cycles_of_codes if uses_codes else _cycles_of_sweep
        share = 0.5 if is_self and not uses_codes else 1
        costs = {
            size: share * cycles(size, width, passing) + width * (1 + size / 13) / queries
            for size in sizes
        }
        size = min(costs, key=costs.__getitem__)
        if costs[size] > 0.85 * share * (width / (20 if uses_codes else 25) + 0.7):
            return None
        # The filters' bounds rely on this step alone.
        return torch.linalg.qr(basis[:, :size].double()).Q.float().contiguous()


# What a pair costs with `size` directions, as measured on Zen 3.
def _cycles_of_codes(size: int, width: int, passing: dict[int, float]) -> float:
    return size / 20 + 0.9 + passing[size] * (width / 6 + 20)


def _cycles_of_sweep(size: int, width: int, passing: dict[int, float]) -> float:
    """A tile goes on to the next 32 directions if any of its pairs passes."""
    chunks = min(size / 32, 1) + sum(min(1, 1.6 * passing[n] ** 0.55) for n in range(32, size, 32))
    return 1.7 * chunks + passing[size] * (width / 7 + 35)


def _centred(rows: Tensor, metric: str) -> Tensor:
    """Finite, with features of at most 1. It overwrites `rows`."""
    rows = rows.float()
    if metric == "cosine":
        rows /= rows.norm(dim=1, keepdim=True)
    rows -= rows.nan_to_num_(0, 0, 0).mean(0)
    return rows.div_(torch.maximum(rows.max(), -rows.min())).nan_to_num_(0, 0, 0)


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
) -> dict[int, float]:
    """For each size, the share of pairs that so many directions cannot rule out, if the share
    `wanted` are neighbours."""
    squares, projected = rows.square().sum(1), rows @ basis
    queries, others = slice(TRIAL_QUERIES), slice(TRIAL_QUERIES, None)
    own_terms = squares[others] / 2
    rank = min(1 + int(2 * wanted * len(own_terms)), len(own_terms))
    limits = (own_terms - rows[queries] @ rows[others].T).kthvalue(rank, keepdim=True).values
    shares = {}
    for size in sizes:
        head = projected[:, :size]
        remainder = (squares - head.square().sum(1)).clamp(min=0).sqrt()
        both = torch.column_stack([head, remainder])
        bounds = own_terms - both[queries] @ both[others].T
        shares[size] = (bounds <= limits).float().mean().item()
    return shares
