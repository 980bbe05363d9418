"""The definition of the noise. csrc/philox.h and the Triton kernel follow it."""

import math

import torch
from torch import Tensor

from ndsgd_kernels.common.precision import widest

LANES = 16
BLOCK = 8 * LANES
GOLDEN = 0x9E3779B9  # 2³² / φ
WORD = 0xFFFFFFFF


def philox(counter: list[Tensor], key: list[Tensor]) -> list[Tensor]:
    """Philox4x32-10 (Salmon et al., 2011), on 32-bit words held in int64."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (
            (p1 >> 32 & WORD) ^ c1 ^ k0,
            p1 & WORD,
            (p0 >> 32 & WORD) ^ c3 ^ k1,
            p0 & WORD,
        )
        k0, k1 = (k0 + GOLDEN) & WORD, (k1 + 0xBB67AE85) & WORD
    return [c0, c1, c2, c3]


def box_muller(word: Tensor) -> tuple[Tensor, Tensor]:
    """Two independent normals from one word.

    The 2³² points (word, word·GOLDEN mod 2³²) form an even lattice on the unit square, so one word
    serves as both uniforms.
    """
    uniform = (word >> 1 | 1).float() * 2.0**-31
    radius = (-2 * uniform.log()).sqrt()
    angle = (word * GOLDEN).int().float() * (2 * math.pi / 2**32)
    return radius * angle.cos(), radius * angle.sin()


def halves(value: Tensor) -> list[Tensor]:
    return [value & WORD, value >> 32 & WORD]


def gaussian(offset: int, count: int, state: Tensor, blocks_at_once: int = 4096) -> Tensor:
    """Elements [offset, offset + count) of the float32 stream that `state` = (seed, step) names.

    Element 128·block + 32·word + 16·half + lane is that half (cosine, sine) of that word of
    Philox(counter = (16·block + lane, step), key = seed), each pair split low word first.
    """
    seed, step = state
    first, last = offset // BLOCK, (offset + count - 1) // BLOCK
    counters = torch.arange(first * LANES, (last + 1) * LANES, device=state.device)
    blocks = []
    for chunk in counters.view(-1, LANES).split(blocks_at_once):
        words = philox(halves(chunk) + halves(step), halves(seed))
        blocks.append(torch.stack([z for word in words for z in box_muller(word)], 1))
    return torch.cat(blocks).view(-1)[offset % BLOCK :][:count]


def add_noise(
    tensors: list[Tensor],
    scales: list[float],
    stds: list[float],
    offsets: list[int],
    state: Tensor,
    strength: Tensor | None = None,
) -> None:
    for tensor, scale, std, offset in zip(tensors, scales, stds, offsets, strict=True):
        result = scale * tensor.to(widest(tensor.device))
        if std:
            noise = std * gaussian(offset, tensor.numel(), state).view(tensor.shape).to(result)
            result += noise if strength is None else strength * noise
        tensor.copy_(result)
