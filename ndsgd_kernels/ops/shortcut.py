"""Tells the commonest calls on the CPU, which may go straight to the kernels.

The usual route's conversions, checks and reshapes take 40 µs, twice as long as a search of 3,000
short rows. Whatever is in doubt takes that route, which alone raises errors.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.backends.cpu import knn as cpu_kernels
from ndsgd_kernels.ops import routing
from ndsgd_kernels.ops.library import FLOAT_DTYPES
from ndsgd_kernels.ops.search import MAX_ROWS, METRICS

CPU = torch.device("cpu")
ARRAY_DTYPES = frozenset(map(np.dtype, "efd"))


def applies(x: Any, reference: Any, k: Any, batched: Any, metric: Any) -> bool:
    """Whether these arguments of `knn` are valid as they are, and at most autograd is watching."""
    if torch.compiler.is_compiling() or not _is_plain(x):
        return False
    shape = points = x.shape
    if reference is not None:
        if type(reference) is not type(x) or not _is_plain(reference) or reference.dtype != x.dtype:
            return False
        points = reference.shape
    return (
        (len(shape) == 2 or (len(shape) == 3 and batched is True))
        and type(batched) is bool
        and len(points) == len(shape)
        and points[-1] == shape[-1]
        and (len(shape) == 2 or points[0] == shape[0])
        and 0 not in shape
        and type(k) is int
        and 0 < k <= points[-2] - (reference is None)
        and max(shape[-2], points[-2]) <= MAX_ROWS
        and metric in METRICS
        and backends.kernels("knn", CPU) is cpu_kernels
    )


def needs_graph(x: Any, reference: Any) -> bool:
    if type(x) is not Tensor or not torch.is_grad_enabled():
        return False
    return x.requires_grad or (reference is not None and reference.requires_grad)


def _is_plain(points: Any) -> bool:
    if type(points) is np.ndarray:
        flags = points.flags
        return flags.c_contiguous and flags.aligned and points.dtype in ARRAY_DTYPES
    return (
        type(points) is Tensor
        and points.is_cpu
        and points.dtype in FLOAT_DTYPES
        and not routing.is_transformed()
        and routing.is_unobserved([points.detach() if points.requires_grad else points])
    )
