"""The public ops: per_sample_norms and clip_accumulate."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import ndsgd_kernels as nk
from ndsgd_kernels.ops.routing import is_unobserved
from tests.ops.samples import (
    assert_rounded,
    dtypes,
    each_dtype,
    each_layout,
    laid_out,
    layouts,
    randn,
    squares_of,
)

pytestmark = pytest.mark.clipping_op


def clipped_sums(grads, bound):
    weights = 1 / (squares_of(*grads).sqrt() / bound).clamp(min=1)
    return [torch.tensordot(weights, grad.double(), 1) for grad in grads]


def check(grads, bound):
    wide = any(grad.dtype == torch.float64 for grad in grads)
    norms = nk.per_sample_norms(grads)
    assert norms.dtype == (torch.float64 if wide else torch.float32)
    torch.testing.assert_close(norms.double(), squares_of(*grads).sqrt(), rtol=2e-6, atol=0)
    exact = all(grad.dtype == torch.float64 for grad in grads)
    sums = nk.clip_accumulate(grads, bound)
    for grad, total, expected in zip(grads, sums, clipped_sums(grads, bound), strict=True):
        assert total.is_contiguous()
        assert total.dtype == grad.dtype
        if total.dtype == torch.float64 and not exact:  # the norm has float32 terms
            total = total.float()
        assert_rounded(total, expected, total.dtype, term=min(bound, 1))


def varied(device, samples, *shape, dtype=torch.float32, layout="contiguous"):
    """Gradients with norms on both sides of √numel."""
    sizes = torch.logspace(-1, 1, samples, device=device).view(-1, *[1] * len(shape))
    return laid_out((randn(device, samples, *shape) * sizes).to(dtype), layout)


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


@each_dtype
@each_layout
def test_matches_the_formula(device, dtype, layout):
    shapes = [(), (37,), (6, 5, 3, 3), (0,), (41, 60)]
    check([varied(device, 21, *shape, dtype=dtype, layout=layout) for shape in shapes], 50.0)


@pytest.mark.parametrize(
    ("samples", "size"), [(1, 9), (150, 3), (38, 5001), (9, 140_001), (9, 400_001), (2, 1_600_001)]
)
def test_sizes_around_each_cache(device, samples, size):
    check([varied(device, samples, size)], math.sqrt(size))


@given(
    samples=st.integers(0, 40),
    tensors=st.lists(
        st.tuples(st.lists(st.integers(0, 9), max_size=3), dtypes, layouts), min_size=1, max_size=3
    ),
    bound=st.sampled_from([0.01, 3.0, math.inf]),
)
def test_any_list(device, samples, tensors, bound):
    check([varied(device, samples, *s, dtype=d, layout=layout) for s, d, layout in tensors], bound)


def test_keeps_the_structure(device):
    weight, bias = varied(device, 4, 3, 2), varied(device, 4, 3)
    sums = nk.clip_accumulate([weight, bias], 1)
    assert isinstance(sums, list)
    torch.testing.assert_close(nk.clip_accumulate((weight, bias), 1), tuple(sums))
    by_name = nk.clip_accumulate({"weight": weight, "bias": bias}, 1)
    torch.testing.assert_close(by_name, {"weight": sums[0], "bias": sums[1]})
    torch.testing.assert_close(nk.clip_accumulate(bias, 1), nk.clip_accumulate([bias], 1)[0])


def test_out_is_added_to_by_key(device):
    grads = {"a": varied(device, 4, 3, 2), "b": varied(device, 4, 3, 2)}
    out = {"b": torch.ones(2, 3, device=device).T, "a": torch.zeros(3, 2, device=device)}
    sums = nk.clip_accumulate(grads, 1)
    assert nk.clip_accumulate(grads, 1, out=out) is out
    torch.testing.assert_close(out, {"a": sums["a"], "b": sums["b"] + 1})


def test_out_may_be_one_of_the_samples(device):
    grads = varied(device, 9, 30)
    expected = grads[0] + nk.clip_accumulate(grads, 1)
    torch.testing.assert_close(nk.clip_accumulate(grads, 1, out=grads[0]), expected)


@pytest.mark.parametrize("samples", [3, 12])
@pytest.mark.parametrize(
    ("dtype", "scale", "bound"),
    [
        (torch.float32, 1e25, 1.0),
        (torch.float32, 5e37, 1e-4),
        (torch.float32, 1e-30, 1e-30),
        (torch.bfloat16, 1e30, 1.0),
        (torch.float16, 1e4, 1.0),
        (torch.float64, 1e200, 1.0),
        (torch.float64, 1e-200, 1e-200),
    ],
)
def test_squares_out_of_range(device, samples, dtype, scale, bound):
    grads = (randn(device, samples, 70, dtype=torch.float64) * scale).to(dtype)
    unscaled = grads.double() / scale
    (expected,) = clipped_sums([unscaled], 1.0)
    assert_rounded(nk.clip_accumulate(grads, bound), expected * bound, dtype)
    norms = nk.per_sample_norms(grads)
    assert_rounded(
        norms[norms.isfinite()], (unscaled.norm(dim=1) * scale)[norms.isfinite()], norms.dtype
    )
    assert torch.equal(norms.isfinite(), (unscaled.norm(dim=1) * scale).to(norms.dtype).isfinite())


@pytest.mark.parametrize("samples", [3, 12])
@pytest.mark.parametrize("bound", [1.0, math.inf])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_propagate(device, samples, bound, value):
    grads = varied(device, samples, 20)
    grads[1, 4] = value
    torch.testing.assert_close(nk.per_sample_norms(grads), grads.norm(dim=1), equal_nan=True)
    (expected,) = clipped_sums([grads], bound)
    torch.testing.assert_close(nk.clip_accumulate(grads, bound), expected.float(), equal_nan=True)


def test_noise_has_the_variance_of_all_samples(device):
    noise = nk.clip_accumulate(torch.zeros(9, 20_000, device=device), 1, sigma=0.5)
    assert noise.std().item() == pytest.approx(1.5, rel=0.02)
    assert abs(noise.mean()) < 0.04


@each_layout
def test_one_seed_gives_one_noise(device, layout):
    grads = [
        varied(device, 9, *shape, layout=layout) for shape in [(7, 5, 3), (0,), (2500,), (7, 5, 3)]
    ]
    noised = nk.clip_accumulate(grads, 1, 0.5, generator=seeded())
    with nk.backend("reference"):
        flat = torch.cat([grad.flatten(1) for grad in grads], 1)
        expected = nk.clip_accumulate(flat, 1, 0.5, generator=seeded())
    assert_rounded(
        torch.cat([total.flatten() for total in noised]), expected.double(), torch.float32
    )


def test_the_generator_advances_only_with_noise():
    grads, generator = torch.ones(2, 50), seeded()
    nk.clip_accumulate(grads, 1, generator=generator)
    assert torch.equal(generator.get_state(), seeded().get_state())
    first, second = (nk.clip_accumulate(grads, 1, 1, generator=generator) for _ in range(2))
    assert not torch.isclose(first, second).any()


def test_no_samples_sum_to_zero(device):
    assert nk.clip_accumulate(torch.empty(0, 3, device=device), 1, sigma=1).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda *grads: nk.per_sample_norms(grads),
        lambda *grads: nk.clip_accumulate(grads, 2.0),
        lambda *grads: nk.clip_accumulate(grads, 2.0, 0.1, generator=seeded()),
        lambda *grads: nk.clip_accumulate(grads, 2.0, out=[grad[0] * 2 for grad in grads]),
    ],
    ids=["norms", "clip", "noise", "out"],
)
def test_gradients(function):
    grads = [
        varied("cpu", 4, *shape, dtype=torch.float64).requires_grad_() for shape in [(2, 3), ()]
    ]
    assert torch.autograd.gradcheck(function, grads, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, grads)


@each_dtype
def test_a_zero_sample_has_finite_gradients(dtype):
    grads = torch.zeros(2, 3, dtype=dtype, requires_grad=True)
    (nk.clip_accumulate(grads, 1).sum() + nk.per_sample_norms(grads).sum()).backward()
    assert torch.equal(grads.grad, torch.ones_like(grads))


def test_compiles_whole():
    def step(grads, out):
        noised = nk.clip_accumulate(grads, 2.0, 0.1)
        return nk.per_sample_norms(grads), noised, nk.clip_accumulate(grads, 2.0, out=out)

    grads = {"weight": varied("cpu", 5, 3, 2).requires_grad_(), "bias": varied("cpu", 5, 3)}
    results = []
    for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        result = run(grads, {"weight": torch.ones(3, 2), "bias": torch.ones(3)})
        loss = result[0].sum() + result[1]["weight"].sum()
        results.append((result, torch.autograd.grad(loss, grads["weight"])))
    torch.testing.assert_close(*results)


def test_tracers_see_the_op():
    def step(grads):
        return nk.clip_accumulate(grads, 1.0) * nk.per_sample_norms(grads).sum()

    first, second = torch.randn(2, 4, 3)
    assert is_unobserved([first])
    torch.testing.assert_close(make_fx(step)(first)(second), step(second))
    torch.testing.assert_close(step(torch._neg_view(first)), -step(first))
    assert step(first.to("meta")).shape == (3,)


def test_function_transforms():
    def loss(grads):
        return nk.clip_accumulate(grads, 1.0).sum() + nk.per_sample_norms(grads).sum()

    batch = torch.randn(2, 4, 3)
    batch[:, 0] = 0
    expected = torch.stack([torch.autograd.functional.jacobian(loss, grads) for grads in batch])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(batch), expected)


GRADS = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("grads", [], ValueError),
        ("grads", [[1.0]], TypeError),
        ("grads", GRADS.numpy(), TypeError),
        ("grads", GRADS.long(), TypeError),
        ("grads", GRADS.to_sparse(), TypeError),
        ("grads", torch.tensor(1.0), ValueError),
        ("grads", [GRADS, torch.ones(3, 3)], ValueError),
        ("grads", [GRADS, GRADS.to("meta")], ValueError),
        *(("max_grad_norm", value, ValueError) for value in (0, -1, math.nan)),
        ("max_grad_norm", None, TypeError),
        *(("sigma", value, ValueError) for value in (-1, math.inf, math.nan)),
        ("out", torch.ones(2), ValueError),
        ("out", torch.ones(3, dtype=torch.float64), TypeError),
        ("out", torch.ones(3, device="meta"), ValueError),
        ("out", torch.ones(1).expand(3), ValueError),
        ("out", [torch.ones(3)] * 2, ValueError),
        ("out", {"a": torch.ones(3)}, ValueError),
        ("generator", 3, TypeError),
    ],
)
def test_a_bad_argument_is_named(argument, value, error):
    with pytest.raises(error, match=argument):
        nk.clip_accumulate(**{"grads": GRADS, "max_grad_norm": 1, argument: value})
