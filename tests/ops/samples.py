"""Inputs and comparisons for the tests of the clipping ops."""

import pytest
import torch
from hypothesis import strategies as st

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = ["contiguous", "channels_last", "reversed", "gaps", "offset"]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda d: str(d).removeprefix("torch."))
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
dtypes, layouts = st.sampled_from(DTYPES), st.sampled_from(LAYOUTS)


def laid_out(tensor, layout):
    """The same values with other strides. Whatever lies between them is NaN."""
    if layout == "contiguous" or tensor.ndim == 0:
        return tensor.contiguous()
    axes = list(range(tensor.ndim))
    if layout in ("channels_last", "reversed"):
        order = axes[::-1] if layout == "reversed" else axes[:1] + axes[2:] + axes[1:2]
        like = {"dtype": tensor.dtype, "device": tensor.device}
        return torch.empty_permuted(tensor.shape, order, **like).copy_(tensor)
    step = 2 if layout == "gaps" else 1
    whole = tensor.new_full([step * size + 1 for size in tensor.shape], torch.nan)
    return whole[tuple(slice(1, None, step) for _ in axes)].copy_(tensor)


def randn(device, *shape, dtype=torch.float32, layout="contiguous"):
    return laid_out(torch.randn(shape).to(device, dtype), layout)


def assert_rounded(actual, exact, dtype, term=0.0):
    """`actual` is the float64 `exact` to a sum's error in the accumulator, and one rounding.

    `term` is the size of a term, which bounds the error where all the sums happen to cancel.
    """
    assert actual.dtype == dtype
    scale = max(term, exact.abs().max().item()) if exact.numel() else 0
    summing = 1e-13 if dtype == torch.float64 else 4e-6
    rounding = torch.finfo(dtype).eps
    atol = summing * scale + rounding * torch.finfo(dtype).tiny
    torch.testing.assert_close(actual.double(), exact, rtol=rounding, atol=atol)


def assert_squares(actual, exact, dtype=torch.float32):
    torch.testing.assert_close(
        actual, exact, rtol=1e-12 if dtype == torch.float64 else 2e-5, atol=0
    )


def squares_of(*grads):
    return sum(grad.double()[..., None].flatten(1).square().sum(1) for grad in grads)
