"""A reference set that is packed once, for many searches."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.common.arrays import Array, as_floats, as_numpy, as_tensor
from ndsgd_kernels.common.progress import Progress, reporting_to
from ndsgd_kernels.common.state import Stateful
from ndsgd_kernels.ops import routing, search, shortcut
from ndsgd_kernels.ops.knn import find
from ndsgd_kernels.ops.library import check_floats, check_same_device
from ndsgd_kernels.ops.search import Metric

# A search within a radius asks for FIRST_K rows, and for GROWTH times more while they all match.
FIRST_K, GROWTH = 32, 8
MOST_PAIRS = 1 << 24  # that it holds at once, beside its results


class Index(Stateful):
    """Exact searches of one set of rows, with the results of `knn`.

    The index keeps its own copy of the rows. Any number of threads may search it at once, and it
    can be pickled.

    Args:
        reference: The rows to search, [M, D]: a tensor, or whatever `numpy.asarray` takes.
        metric: "euclidean", "cosine" or "inner_product", as in `knn`.
    """

    _saved = ("metric", "_reference")

    def __init__(self, reference: Array, metric: Metric = "euclidean") -> None:
        rows = as_floats("reference", reference)
        search.check_points("reference", rows, batched=False)
        search.check_metric(metric, rows)
        if not 0 < len(rows) <= search.MAX_ROWS:
            raise ValueError(f"reference must have 1 to {search.MAX_ROWS} rows, got {len(rows)}")
        self.metric = metric
        self._reference = rows.detach().clone(memory_format=torch.contiguous_format)
        self._pack()

    @property
    def reference(self) -> Tensor:
        """The index's own rows, [M, D], which must not be written to."""
        return self._reference

    def __len__(self) -> int:
        return len(self._reference)

    def __repr__(self) -> str:
        return f"Index({len(self)} rows of {self._reference.shape[1]}, metric={self.metric!r})"

    def search(
        self,
        queries: Array,
        k: int,
        *,
        exclude: Array | None = None,
        progress: Progress | None = None,
    ) -> tuple[Any, Any]:
        """Distances and indices, [N, k], of the rows nearest to each of `queries`, [N, D].

        `exclude`, [M] booleans, marks rows to leave out. If fewer than k are left, the rest are
        missing, as in `knn`. Results are tensors, with gradients for the queries, if `queries` is a
        tensor, and otherwise NumPy arrays.
        """
        if exclude is None and progress is None and self._packed:
            rows = self._array if type(queries) is np.ndarray else self._reference
            if (
                rows is not None
                and shortcut.applies(queries, rows, k, False, self.metric)
                and not shortcut.needs_graph(queries, None)
            ):
                return self._packed.search(queries, k, None)
        x, mask = self._queries(queries), self._mask(exclude)
        search.check_integer(k)
        if not 1 <= k <= len(self):
            raise ValueError(f"k must be from 1 to {len(self)}, the number of rows, got {k}")
        if progress is None:
            found = self._search(x, k, mask)
        else:
            with reporting_to(progress):
                found = self._search(x, k, mask)
        return found if isinstance(queries, Tensor) else as_numpy(found)

    def within(
        self, queries: Array, radius: float, *, exclude: Array | None = None
    ) -> tuple[Any, Any, Any]:
        """Every row at most `radius` from each of `queries`, [N, D], nearest first.

        Returns distances and indices, both [matches], and offsets, [N + 1]: query i's matches are
        those from `offsets[i]` to `offsets[i + 1]`. That is the order in which `scipy.sparse`
        takes a CSR matrix. Under "inner_product" a match is at least `radius`.
        """
        if math.isnan(radius := float(radius)):
            raise ValueError(f"radius must be a number, got {radius!r}")
        x, mask = self._queries(queries), self._mask(exclude)
        sign = -1 if self.metric == "inner_product" else 1
        pending, k = torch.arange(len(x), device=x.device), min(FIRST_K, len(self))
        parts: list[tuple[Tensor, Tensor, Tensor]] = []
        while len(pending) or not parts:
            unfinished = []
            for rows in pending.split(max(1, MOST_PAIRS // k)):
                distances, indices = self._search(x[rows], k, mask)
                matches = (sign * distances <= sign * radius) & (indices >= 0)
                has_more = matches[:, -1] & (k < len(self))
                matches &= ~has_more[:, None]
                parts.append(
                    (rows.repeat_interleave(matches.sum(1)), distances[matches], indices[matches])
                )
                unfinished.append(rows[has_more])
            pending, k = torch.cat(unfinished), min(k * GROWTH, len(self))
        owners, distances, indices = map(torch.cat, zip(*parts, strict=True))
        owners, order = owners.sort(stable=True)
        offsets = torch.searchsorted(owners, torch.arange(len(x) + 1, device=x.device))
        found = distances[order], indices[order], offsets
        return found if isinstance(queries, Tensor) else as_numpy(found)

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._pack()

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.metric, self._reference = "euclidean", state["reference"]
        self.load_state_dict(state)

    def _pack(self) -> None:
        """The packed form suits this processor, so it is never stored."""
        self._kernels = search.kernels("knn", self._reference.device)
        packed = getattr(self._kernels, "Packed", None)
        self._packed = packed and packed(self._reference, self.metric)
        has_array = packed and self._reference.dtype != torch.bfloat16
        self._array = self._reference.numpy() if has_array else None

    def _queries(self, queries: Array) -> Tensor:
        x, y = as_floats("queries", queries), self._reference
        check_floats("queries", x)
        if x.ndim != 2 or x.shape[1] != y.shape[1]:
            raise ValueError(f"queries must have shape [N, {y.shape[1]}], got {list(x.shape)}")
        if x.dtype == y.dtype and x.device == y.device:
            return x
        if isinstance(queries, Tensor):
            check_same_device("queries", x, "the index", y)
        return x.to(y.device, torch.promote_types(x.dtype, y.dtype))

    def _mask(self, exclude: Array | None) -> Tensor | None:
        if exclude is None:
            return None
        mask = as_tensor("exclude", exclude)
        if mask.dtype != torch.bool or mask.shape != (len(self),):
            raise ValueError(
                f"exclude must be {len(self)} booleans, one for each row, "
                f"got {mask.dtype} of shape {list(mask.shape)}"
            )
        return mask.to(self._reference.device)

    def _search(self, x: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if (
            self._packed
            and not _is_recorded(x)
            and search.kernels("knn", x.device) is self._kernels
        ):
            return self._packed.search(x.resolve_neg(), k, mask)
        y = (
            self._reference
            if mask is None
            else self._reference.masked_fill(mask[:, None], math.nan)
        )
        return find(x, y, k, self.metric)


def _is_recorded(x: Tensor) -> bool:
    """Whether autograd, a compiler, a tracer or a subclass must see the search as an op."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or shortcut.needs_graph(x, None)
        or routing.is_transformed()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )
