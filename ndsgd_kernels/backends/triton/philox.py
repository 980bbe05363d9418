"""The Gaussian stream that python_fallback/add_noise.py defines."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ndsgd_kernels.backends.triton.numerics import INTERPRETED
from ndsgd_kernels.reference import add_noise as definition

LANES = tl.constexpr(definition.LANES)
BLOCK = tl.constexpr(definition.BLOCK)
GOLDEN = tl.constexpr(definition.GOLDEN)
RADIANS_PER_STEP = tl.constexpr(2 * math.pi / 2**32)


@triton.jit
def _words(counter, state):
    seed, step = tl.load(state), tl.load(state + 1) + tl.zeros_like(counter)
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    return tl.philox(seed, low, high, step.to(tl.uint32), (step >> 32).to(tl.uint32))


@triton.jit
def _box_muller(word):
    radius = tl.sqrt(-2 * tl.log((word >> 1 | 1).to(tl.float32) * 2.0**-31))
    turn = tl.mul(word, GOLDEN, sanitize_overflow=False).to(tl.int32, bitcast=True)
    angle = turn.to(tl.float32) * RADIANS_PER_STEP
    if INTERPRETED:
        return radius * tl.cos(angle), radius * tl.sin(angle)
    else:  # within 2⁻²¹ on [−π, π]
        return radius * libdevice.fast_cosf(angle), radius * libdevice.fast_sinf(angle)


@triton.jit
def gaussian_blocks(first, state, BLOCKS: tl.constexpr):
    """`BLOCKS` whole blocks of the stream, from block `first`, as one vector."""
    counter = (first + tl.arange(0, BLOCKS)[:, None]) * LANES + tl.arange(0, LANES)[None, :]
    w0, w1, w2, w3 = _words(counter, state)
    words = tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (BLOCKS, LANES, 4))
    cosine, sine = _box_muller(words)
    return tl.reshape(tl.permute(tl.join(cosine, sine), (0, 2, 3, 1)), (BLOCKS * BLOCK,))


@triton.jit
def gaussian_at(index, state):
    """Any elements of the stream, at the cost of a Philox call for each."""
    w0, w1, w2, w3 = _words(index // BLOCK * LANES + index % LANES, state)
    part = (index % BLOCK // LANES).to(tl.int32)
    word = tl.where(part < 4, tl.where(part < 2, w0, w1), tl.where(part < 6, w2, w3))
    cosine, sine = _box_muller(word)
    return tl.where(part % 2 == 0, cosine, sine)
