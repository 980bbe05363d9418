"""Hostile point sets, and the float64 search that results are judged against."""

import math
from decimal import Decimal

import numpy as np
import torch


def _with(points, index, value):
    points[index] = value
    return points


def _last_bits(n, d):
    return (torch.randn(d).view(torch.int32) + torch.randint(4, (n, d)).int()).view(torch.float32)


def _non_finite(n, d):
    points = torch.randn(n, d)
    points[0::7, 0], points[3::11, -1], points[5::13] = math.nan, math.inf, -math.inf
    return points


def _row_scales(n, d, decades, dtype):
    return torch.randn(n, d, dtype=dtype) * 10 ** torch.empty(n, 1, dtype=dtype).uniform_(
        -decades, decades
    )


POINT_SETS = {
    "gaussian": torch.randn,
    "offset": lambda n, d: 512_000 + torch.randn(n, d),
    "far clusters": lambda n, d: (
        1e4 * torch.randn(3, d)[torch.arange(n) % 3] + torch.randn(n, d) / 50
    ),
    "huge feature": lambda n, d: _with(torch.randn(n, d), (..., 0), 1e7 * torch.randint(3, (n,))),
    "huge row": lambda n, d: _with(torch.randn(n, d), n // 2, 1e30),
    "last bits": _last_bits,
    "duplicates": lambda n, d: torch.randn(n // 3 + 1, d)[torch.randint(n // 3 + 1, (n,))],
    "all equal": lambda n, d: torch.randn(d).repeat(n, 1),
    "lattice": lambda n, d: torch.randint(3, (n, d)).float(),
    "sorted line": lambda n, d: torch.linspace(9, 0, n)[:, None] * torch.randn(d),
    "scale 1e-15": lambda n, d: 1e-15 * torch.randn(n, d),
    "scale 1e15": lambda n, d: 1e15 * torch.randn(n, d),
    "scale 1e-30": lambda n, d: 1e-30 * torch.randn(n, d),
    "scale 1e30": lambda n, d: 1e30 * torch.randn(n, d),
    "every scale": lambda n, d: _row_scales(n, d, 30, torch.float32),
    "non-finite": _non_finite,
    "float16 overflow": lambda n, d: (6e4 * torch.rand(n, d)).half(),
    "bfloat16": lambda n, d: torch.randn(n, d).bfloat16(),
    "float64 offset": lambda n, d: 1e12 + torch.randn(n, d, dtype=torch.float64),
    "float64 every scale": lambda n, d: _row_scales(n, d, 250, torch.float64),
}


def all_distances(x, reference=None):
    """[N, M] in float64, with NaN for a pair that cannot be neighbours."""
    a, b = x.double().cpu(), (x if reference is None else reference).double().cpu()
    if x.dtype == torch.float64:
        distances = a.new_zeros(len(a), len(b))
        for column in range(a.shape[1]):
            distances = distances.hypot(a[:, None, column] - b[None, :, column])
    else:
        distances = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
    distances[~a.isfinite().all(1)] = math.nan
    distances[:, ~b.isfinite().all(1)] = math.nan
    return distances.fill_diagonal_(math.nan) if reference is None else distances


def assert_exact(found, x, reference=None, same_indices=False):
    """Indices are judged by their distances, unless the ties are exact in any arithmetic."""
    distances, indices = (t.cpu() for t in found)
    assert distances.dtype == (torch.float64 if x.dtype == torch.float64 else torch.float32)
    assert indices.dtype == torch.int64
    k, pairs, finite = indices.shape[1], all_distances(x, reference), x.isfinite().all(1).cpu()
    assert distances[~finite].isnan().all()
    assert (indices[~finite] == -1).all()
    distances, indices, pairs = distances[finite], indices[finite], pairs[finite]

    expected = pairs.topk(k, largest=False).values
    missing = expected.isnan()
    assert torch.equal(indices == -1, missing)
    expected = expected.masked_fill(missing, math.inf)
    gathered = pairs.gather(1, indices.clamp(min=0)).masked_fill(missing, math.inf)
    rtol = 1e-12 if x.dtype == torch.float64 else 1e-5
    torch.testing.assert_close(distances.double(), expected, rtol=rtol, atol=0)
    torch.testing.assert_close(gathered, expected, rtol=rtol, atol=0)

    steps, index_steps = distances.diff(), indices.diff()
    assert ((steps > 0) | ((steps == 0) & (index_steps > 0)) | missing[:, 1:]).all()
    if same_indices:
        order = pairs.to(distances.dtype).sort(stable=True).indices[:, :k]
        assert torch.equal(indices, order.masked_fill(missing, -1))


def assert_best(found, x, reference=None, metric="euclidean", own_rows=False):
    """`assert_exact` for any metric. Products are judged in long doubles, where none overflows.

    With `own_rows`, `x` is the first rows of a self-search of `reference`.
    """
    if metric == "euclidean":
        return assert_exact(found, x, reference)
    values, indices = (t.detach().cpu().numpy() for t in found)
    rows = (x, x if reference is None else reference)
    a, b = (t.detach().double().cpu().numpy().astype(np.longdouble) for t in rows)
    with np.errstate(all="ignore"):
        lengths = [np.sqrt((t * t).sum(1)) for t in (a, b)]
        usable = [np.isfinite(n) & ((n > 0) | (metric != "cosine")) for n in lengths]
        scales = np.outer(*lengths)
        pairs = 1 - a @ b.T / scales if metric == "cosine" else -(a @ b.T)
        errors = 1e-14 * np.sqrt(abs(pairs)) + 1e-17 if metric == "cosine" else 1e-14 * scales
        pairs[:, ~usable[1]] = np.nan
        if reference is None or own_rows:
            np.fill_diagonal(pairs, np.nan)
        assert np.isnan(values[~usable[0]]).all()
        assert (indices[~usable[0]] == -1).all()
        values, indices, pairs, errors = (t[usable[0]] for t in (values, indices, pairs, errors))
        values = values if metric == "cosine" else -values
        order = np.argsort(pairs, 1)[:, : indices.shape[1]]
        missing = np.isnan(np.take_along_axis(pairs, order, 1))
        assert np.array_equal(indices == -1, missing)
        assert (values[missing] == np.inf).all()
        limits = np.finfo(values.dtype)
        error = limits.tiny + sum(np.take_along_axis(errors, at, 1) for at in (order, indices))
        for at in (order, indices):
            truth = np.take_along_axis(pairs, at, 1)
            close = abs(values - truth) <= error + max(limits.eps, 1e-12) * abs(truth)
            assert (close | (values == truth.astype(values.dtype)) | missing).all()
    tied = values[:, 1:] == values[:, :-1]
    assert ((values[:, 1:] > values[:, :-1]) | tied & (np.diff(indices) > 0) | missing[:, 1:]).all()


def hill(distances):
    """The definition, row by row, in 28 digits."""
    estimates = []
    for row in distances.tolist():
        counted = [r for r in row if r > 0] if math.isfinite(row[-1]) else []
        total = sum((Decimal(row[-1]) / Decimal(r)).ln() for r in counted)
        estimates.append(len(counted) / float(total) if total else math.nan)
    return torch.tensor(estimates, dtype=torch.float64)
