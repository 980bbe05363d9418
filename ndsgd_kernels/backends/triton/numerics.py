"""Arithmetic that the kernels share: casts, products on tensor cores, squares kept in range."""

import triton
import triton.language as tl

from ndsgd_kernels.backends.triton import launch

# The interpreter multiplies the bits of bfloat16 as integers, and truncates casts to it.
INTERPRETED = tl.constexpr(launch.INTERPRETED)
INF = tl.constexpr(float("inf"))


@triton.constexpr_function
def accumulator(dtype):
    return tl.float64 if dtype == tl.float64 else tl.float32


@triton.jit
def widen(x):
    return x.to(accumulator(x.dtype))


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """Round to the nearest `DTYPE`."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def dot(a, b, total):
    """total + a·b on tensor cores. Three TF32 products give float32's accuracy."""
    if INTERPRETED and a.dtype == tl.bfloat16:
        return tl.dot(widen(a), widen(b), total, input_precision="ieee")
    elif a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def binade(peak):
    """A normal power of two near `peak` >= 0, and its inverse. Scaling by them is exact."""
    if peak.dtype == tl.float64:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int64, bitcast=True) >> 52 & 2047, 1), 2045)
        unit, inverse = exponent << 52, (2046 - exponent) << 52
    else:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int32, bitcast=True) >> 23 & 255, 1), 253)
        unit, inverse = exponent << 23, (254 - exponent) << 23
    return unit.to(peak.dtype, bitcast=True), inverse.to(peak.dtype, bitcast=True)


@triton.jit
def scaled_squares(x):
    """Float64 (sum, unit) for each row, with Σ x² = sum·unit², however large or small x is.

    The work on each element stays in x's precision, since most GPUs are slow in float64.
    """
    unit, inverse = binade(tl.max(tl.abs(x), 1))
    x *= inverse[:, None]
    return tl.sum(x * x, 1).to(tl.float64), unit.to(tl.float64)


@triton.jit
def row_squares(x):
    total, unit = scaled_squares(x)
    return total * unit * unit


@triton.jit
def tile_squares(x):
    unit, inverse = binade(tl.max(tl.abs(x)))
    x *= inverse
    return tl.sum(x * x).to(tl.float64) * unit * unit
