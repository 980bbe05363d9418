"""The paths that only the Triton clipping kernels have. tests/ops holds the ops' contract."""

from unittest import mock

import pytest
import torch

import ndsgd_kernels as nk
from ndsgd_kernels.ops.add_noise import add_noise
from ndsgd_kernels.ops.affine_sample_grads import affine_sample_grads
from ndsgd_kernels.ops.conv_sample_grads import conv_sample_grads
from ndsgd_kernels.ops.conv_squared_norms import conv_squared_norms
from ndsgd_kernels.ops.embedding_squared_norms import embedding_squared_norms
from ndsgd_kernels.ops.outer_squared_norms import grouped_squared_norms, outer_squared_norms
from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.ops.weighted_sum import weighted_sum
from ndsgd_kernels.ops.weighted_weight_grad import grouped_weight_grads, weighted_weight_grad
from tests.backends.gpu.compare import layouts, matches_reference

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def clip(grads, state):
    return torch.ops.ndsgd.clip_accumulate(grads, 2.0, 0.3, state)


def test_a_long_mixed_list_spans_several_tables(gpu):
    grads = [*layouts(5), *(torch.randn(5, 4 * n) for n in range(1, 36))]
    grads += [torch.randn(5, 9, dtype=dtype) for dtype in DTYPES[2:]]
    matches_reference(gpu, clip, grads, torch.tensor([-5, 1 << 40]))
    matches_reference(gpu, weighted_sum, grads[:7], torch.rand(5))


def test_wide_tiles_and_norms_of_many_pieces(gpu, monkeypatch):
    from ndsgd_kernels.backends.triton import tiles, weighted_sum

    monkeypatch.setattr(weighted_sum, "WIDE", 1)
    monkeypatch.setitem(tiles.TILES["norms"], "COLUMNS", 2)
    grads = [torch.randn(6, 70_001)]
    matches_reference(gpu, clip, grads, torch.tensor([1, 2]))
    matches_reference(gpu, nk.per_sample_norms, grads)
    matches_reference(gpu, sample_squared_norms, grads, tolerance=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_noise_in_every_layout_and_at_any_offset(gpu, dtype):
    def noised(tensors, state):
        offsets = [0, 127, 1 << 62, (1 << 36) - 50, 3, 0, 128, 77]
        add_noise(tensors, [0.1] * 8, [1.5] * 7 + [0.0], offsets, state)
        return tensors

    tensors = [*layouts(23, dtype=dtype), torch.randn(9, dtype=dtype)]
    tolerance = 1e-5 if dtype == torch.float64 else None  # the noise itself is float32
    matches_reference(gpu, noised, tensors, torch.tensor([-1, -2]), tolerance=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("positions", "m", "n", "form"),
    [(130, 400, 520, "gram"), (5, 70, 33, "gram"), (150, 130, 20, "products"), (0, 3, 4, "gram")],
)
def test_both_forms_of_outer_squared_norms(gpu, dtype, positions, m, n, form, monkeypatch):
    from ndsgd_kernels.backends.triton import products

    monkeypatch.setattr(products, "rival_tiles", lambda *_: ([f"{form}.{8 * dtype.itemsize}"], 0))
    if dtype == torch.float64:
        positions, m, n = positions // 2, m // 3, n // 3
    a, g = (torch.randn(2, positions, width, dtype=dtype) for width in (m, n))
    matches_reference(
        gpu, outer_squared_norms, a, g, tolerance=None if dtype.itemsize == 8 else 1e-5
    )


def test_the_product_redoes_each_sample_whose_gram_form_is_unsound(gpu):
    a, g = torch.randn(5, 6, 100), torch.randn(5, 6, 90)
    a[1] += 300
    g[1] -= g[1].mean(0)
    a[2] *= 1e25
    g[3] *= 1e-25
    g[4] = 0
    expected = (a.double().mT @ g.double()).square().sum((1, 2))
    got = outer_squared_norms(a.to(gpu), g.to(gpu)).cpu()
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("channels", "size", "kernel", "stride", "padding", "dilation", "groups"),
    [
        pytest.param((70, 80), (4, 3), 3, 1, 1, 1, 1, id="gram"),
        pytest.param((96, 128), (5, 4), 2, 2, 1, 1, 2, id="grouped-gram"),
        pytest.param((20, 70), (9, 11), 3, 2, 2, 2, 1, id="tiles"),
        pytest.param((6, 10), (4, 5, 3), 2, 1, 1, 1, 2, id="3d"),
        pytest.param((5, 7), (6, 6), 1, 1, 0, 1, 1, id="pointwise"),
        pytest.param((16, 32), (4, 8), 1, 1, 0, 1, 1, id="channels-first-in-place"),
        pytest.param((80, 96), (4, 4), 1, 1, 0, 1, 1, id="channels-first-gram"),
        pytest.param((3, 16), (8, 8), 3, 2, 1, 1, 1, id="stem"),
        pytest.param((35, 35), (5, 6), 5, 1, 2, 1, 35, id="depthwise"),
        pytest.param((6, 9), (11,), 3, 2, 0, 1, 3, id="small-groups"),
        pytest.param((2, 3), (2100,), 3, 1, 1, 1, 1, id="split"),
    ],
)
def test_convolutions(
    gpu, dtype, channels, size, kernel, stride, padding, dilation, groups, monkeypatch
):
    from ndsgd_kernels.backends.triton import products

    monkeypatch.setattr(products, "NOMINAL_BATCH", 1)
    output = [(s + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 for s in size]
    x = torch.randn(2, channels[0], *size, dtype=dtype)
    g = torch.randn(2, channels[1], *output, dtype=dtype)
    settings = *([value] * len(size) for value in (kernel, stride, padding, dilation)), groups
    matches_reference(gpu, conv_sample_grads, x, g, *settings, tolerance=1e-5)
    matches_reference(gpu, conv_squared_norms, x, g, *settings, tolerance=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(70, 1, 70, 5), (9, 70, 20, 30), (2, 3, 140, 513)])
def test_weighted_weight_grad_by_rows_by_samples_and_split(gpu, dtype, shape):
    batch, positions, m, n = shape
    a, g = (torch.randn(batch, positions, width, dtype=dtype) for width in (m, n // 4 + 1))
    matches_reference(gpu, weighted_weight_grad, a, g, torch.rand(batch))


@pytest.mark.parametrize("widths", [(512, 530), (530, 512)])
def test_weighted_weight_grad_through_cublas(gpu, widths):
    a, g = (torch.randn(7, 3, width, dtype=torch.bfloat16).transpose(0, 1) for width in widths)
    matches_reference(gpu, weighted_weight_grad, a, g, torch.rand(3))


@pytest.mark.parametrize(
    ("layers", "positions", "width", "launches"),
    [(35, 1, 8, 2), (3, 3, 72, 2), (3, 40, 8, 1), (2, 3, 71, 8)],
    ids=["rows", "gram", "product", "padded"],
)
def test_like_layers_share_their_launches(gpu, layers, positions, width, launches):
    from ndsgd_kernels.backends.triton import launch

    a, g = torch.randn(2, layers, 2, positions, width)
    a[-1, 1] *= 1e25  # so that the product redoes one sample of the last layer
    g[-1, 1] *= 1e-25
    with mock.patch.object(launch, "start", wraps=launch.start) as start:
        matches_reference(gpu, grouped_squared_norms, list(a), list(g), tolerance=1e-5)
    assert start.call_count == launches


def test_like_layers_over_split_positions(gpu, monkeypatch):
    from ndsgd_kernels.backends.triton import products

    monkeypatch.setattr(products, "NOMINAL_BATCH", 1)
    monkeypatch.setattr(products, "LEAST_SPAN", 64)
    a, g = torch.randn(2, 2, 3, 130, 4)
    matches_reference(gpu, grouped_squared_norms, list(a), list(g), tolerance=1e-5)


@pytest.mark.parametrize("widths", [(512, 520), (520, 512)])
def test_like_layers_share_their_scaled_copies(gpu, monkeypatch, widths):
    from ndsgd_kernels.backends.triton import weighted_weight_grad

    monkeypatch.setattr(weighted_weight_grad, "COPY_BYTES", 2 * (2 * 3 * 512 * 2))  # two layers
    a, g = (list(torch.randn(5, 2, 3, width, dtype=torch.bfloat16)) for width in widths)
    matches_reference(gpu, grouped_weight_grads, a, g, torch.rand(2))


def test_small_weights_survive_in_float16(gpu):
    a, g = torch.rand(2, 20, 8).half() / 100, torch.rand(2, 20, 8).half() * 6e4
    matches_reference(gpu, weighted_weight_grad, a, g, torch.full((2,), 1e-7))


@pytest.mark.parametrize("channels_first", [False, True])
def test_affine_gradients_over_split_positions(gpu, channels_first):
    x, g = torch.randn(2, 2, 3, 4200).mT if channels_first else torch.randn(2, 2, 4200, 3)
    mean, rstd = torch.rand(2, 1, 1, 3) if channels_first else torch.rand(2, 2, 4200, 1)
    matches_reference(gpu, affine_sample_grads, x, g, mean, rstd)


@pytest.mark.parametrize("dtype", DTYPES)
def test_runs_of_equal_ids_across_blocks(gpu, dtype):
    ids = torch.stack(
        [torch.randint(most, (100,)) for most in (1, 3, 1000)] + [torch.arange(100) // 32]
    )
    g = torch.randn(4, 100, 70, dtype=dtype)
    matches_reference(gpu, embedding_squared_norms, ids, g, 1, tolerance=1e-5)
