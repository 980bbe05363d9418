"""The backward pass of `knn` and `lid`: a pair's gradient lies along its two rows' difference."""

import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch
from ndsgd_kernels.backends.triton.numerics import INF, widen
from ndsgd_kernels.backends.triton.packing import set_strides
from ndsgd_kernels.backends.triton.tiles import fitted


def search_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    estimates: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
) -> tuple[Tensor, Tensor]:
    """`grad` is for the estimates if they are given, and for the distances if not."""
    (sets, rows, width), y = x.shape, x if reference is None else reference
    grad_x = grad.new_zeros(x.shape)
    grad_y = grad_x if reference is None else grad.new_zeros(y.shape) if to_reference else None
    tile = fitted("search_backward", COLUMNS=width)
    saved = [t if t is None else t.contiguous() for t in (grad, estimates, distances, indices)]
    points = x, set_strides(x), y, set_strides(y), grad_x, grad_y
    sizes = sets * rows, rows, y.shape[1], width, indices.shape[2]
    programs = cdiv(sets * rows, tile["ROWS"]) * cdiv(width, tile["COLUMNS"])
    launch(_search_backward, programs, x.device, *saved, *points, *sizes, **tile)
    return grad_x.to(x.dtype), x.new_empty(0) if reference is None or grad_y is None else grad_y.to(
        x.dtype
    )


@triton.jit(do_not_specialize=["queries", "rows", "references", "k"])
def _search_backward(
    grad,
    estimates,
    distances,
    indices,
    x,
    x_strides,
    y,
    y_strides,
    grad_x,
    grad_y,
    queries,
    rows,
    references,
    width,
    k,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program, across = tl.program_id(0), (width + COLUMNS - 1) // COLUMNS
    query = ((program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = ((program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live, which = query < queries, query // rows
    x += which * x_strides[0] + query % rows * x_strides[1] + columns * x_strides[2]
    y += which * y_strides[0] + columns * y_strides[2]
    own = widen(tl.load(x, live & (columns < width), 0.0))
    distances += query * k
    active = live
    if estimates is not None:
        estimate = tl.load(estimates + query, live, 0.0)
        active &= estimate == estimate
        positive = tl.zeros((ROWS, 1), tl.int32)
        for j in range(k):
            positive += (tl.load(distances + j, live, 0.0) > 0).to(tl.int32)
        slope = tl.load(grad + query, live, 0.0) * estimate * estimate / positive

    total = tl.zeros((ROWS, COLUMNS), own.dtype)
    for j in range(k):
        distance = tl.load(distances + j, live, 0.0)
        index = tl.load(indices + query * k + j, live, -1)
        counts = active & (distance > 0) & (distance < INF) & (index >= 0) & (index < references)
        if estimates is not None:
            force = slope * tl.where(j == k - 1, 1 - positive, 1) / distance
        else:
            force = tl.load(grad + query * k + j, live, 0.0)
        inside = counts & (columns < width)
        other = widen(tl.load(y + index * y_strides[1], inside, 0.0))
        step = tl.where(counts, (own - other) / distance * force, 0)
        total += step
        if grad_y is not None:
            place = (which * references + index) * width + columns
            tl.atomic_add(grad_y + place, -step, inside, sem="relaxed")
    tl.atomic_add(grad_x + query * width + columns, total, live & (columns < width), sem="relaxed")
