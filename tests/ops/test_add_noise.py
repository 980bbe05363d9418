import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.ops.add_noise import add_noise
from ndsgd_kernels.reference.add_noise import gaussian, philox
from tests.ops.samples import assert_rounded, each_dtype, each_layout, randn

pytestmark = pytest.mark.clipping_op

INT64 = st.integers(-(2**63), 2**63 - 1)


def noise(count, seed=1, step=0, offset=0, device="cpu"):
    z = torch.zeros(count, device=device)
    add_noise([z], [1.0], [1.0], [offset], torch.tensor([seed, step], device=device))
    return z.double()


def test_philox_gives_the_published_answer():
    counter = torch.tensor([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344])
    words = philox(list(counter), list(torch.tensor([0xA4093822, 0x299F31D0])))
    assert list(map(int, words)) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_the_stream_never_changes(device):
    """Saved runs resume with the same noise."""
    expected = [-0.1719297, 0.5051064, -0.2044275, 1.3393279, 1.1147199, 0.1789323, 0.768434]
    assert noise(100, 1, 2, device=device)[3::16].tolist() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("strength", [0.0, 0.25])
def test_a_strength_on_the_device_multiplies_every_std(device, strength):
    tensors, state = torch.ones(2, 50, device=device), torch.tensor([1, 0], device=device)
    strength = torch.tensor(strength, device=device)
    add_noise(list(tensors), [1.0, 0.5], [2.0, 2.0], [0, 50], state, strength)
    drawn = 2 * strength * noise(100, device=device).view(2, 50)
    assert_rounded(tensors, drawn + drawn.new_tensor([[1.0], [0.5]]), torch.float32)


@each_dtype
@each_layout
def test_scales_and_adds_by_logical_index(device, dtype, layout):
    shapes = [(), (0,), (5,), (6, 19, 3, 3), (33, 35)]
    tensors = [randn(device, *shape, dtype=dtype, layout=layout) for shape in shapes]
    scales, stds = [0.5, 1.0, -2.0, 1.0, 0.25], [1.0, 1.0, 0.0, 0.125, 3.0]
    offsets, state = [9, 0, 1, 127, 2**40 + 5], torch.tensor([7, 3], device=device)
    before = [tensor.double().clone() for tensor in tensors]
    add_noise(tensors, scales, stds, offsets, state)
    for tensor, old, scale, std, offset in zip(tensors, before, scales, stds, offsets, strict=True):
        expected = scale * old + std * gaussian(offset, old.numel(), state).view(old.shape)
        if dtype == torch.float64:  # z itself has float32's precision
            tensor = tensor.float()
        assert_rounded(tensor, expected, tensor.dtype)


def test_a_large_strided_tensor(device):
    tensor = torch.zeros(300, 260, device=device)[:, 1:].T
    add_noise([tensor], [1.0], [1.0], [3], torch.tensor([1, 0], device=device))
    assert torch.equal(tensor.flatten().double(), noise(tensor.numel(), offset=3, device=device))


@given(seed=INT64, step=INT64, offset=st.integers(0, 2**62), count=st.integers(1, 1500))
def test_every_backend_draws_the_same_stream(device, seed, step, offset, count):
    expected = gaussian(offset, count, torch.tensor([seed, step], device=device)).double()
    torch.testing.assert_close(
        noise(count, seed, step, offset, device), expected, rtol=0, atol=4e-6
    )


def test_counters_carry_into_their_high_word(device):
    offset = 2**35 - 200
    expected = gaussian(offset, 600, torch.tensor([1, 0], device=device)).double()
    torch.testing.assert_close(
        noise(600, offset=offset, device=device), expected, rtol=0, atol=4e-6
    )


def test_a_shard_gets_its_slice(device):
    assert torch.equal(noise(700, offset=301, device=device), noise(1001, device=device)[301:])


def test_zero_deviation_only_scales(device):
    tensor = torch.tensor([1.5, -0.0, torch.inf, torch.nan], device=device)
    expected = tensor * 3
    add_noise([tensor], [3.0], [0.0], [0], torch.tensor([1, 0], device=device))
    torch.testing.assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True)


def test_autograd_notices_the_write():
    weight = torch.ones(3, requires_grad=True)
    loss = weight.square().sum()
    add_noise([weight.detach()], [1.0], [1.0], [0], torch.tensor([1, 0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_noise_is_normal():
    count = 1 << 21
    z = noise(count)
    for power, moment, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96), (6, 15, 10170)]:
        assert abs(z.pow(power).mean() - moment) < 4 * math.sqrt(variance / count)
    uniform = torch.special.ndtr(z).sort().values
    kolmogorov = (uniform - torch.linspace(0, 1, count, dtype=torch.float64)).abs().max()
    assert kolmogorov < 1.95 / math.sqrt(count)
    tail = count * math.erfc(4 / math.sqrt(2))
    assert abs((z.abs() > 4).sum() - tail) < 4 * math.sqrt(tail)


@pytest.mark.parametrize(
    "other",
    [{"offset": 1}, {"offset": 16}, {"offset": 32}, {"offset": 128}, {"seed": 2}, {"step": 1}],
)
def test_noise_is_independent(other):
    """Offset 16 pairs the two normals that come from one word."""
    count, bins = 1 << 20, 32
    first, second = (
        (torch.special.ndtr(z) * bins).long() for z in (noise(count), noise(count, **other))
    )
    counts = torch.bincount(first * bins + second, minlength=bins**2)
    chi_square = ((counts - count / bins**2) ** 2).sum() * bins**2 / count
    assert abs(chi_square - bins**2) < 4 * math.sqrt(2) * bins
