"""What the portable backend owes beyond the ops' contract, which tests/ops holds."""

from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ndsgd_kernels as nk
from ndsgd_kernels.backends import cpu
from ndsgd_kernels.backends.portable import add_noise, knn, numerics
from ndsgd_kernels.common import precision
from ndsgd_kernels.ops.outer_squared_norms import outer_squared_norms
from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.ops.weighted_sum import weighted_sum
from ndsgd_kernels.ops.weighted_weight_grad import weighted_weight_grad
from tests.backends.gpu import workloads
from tests.backends.gpu.compare import Doubles, assert_agree, layouts, matches_reference


@pytest.fixture
def portable(poisoned):
    with nk.backend("portable"):
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_layer_of_vit_b_takes_one_more_product_and_no_bulk_float64(dtype):
    """A plain step takes three products for each layer."""
    calls = [
        workloads.prepare_call(build, "meta", 32, 197, 768, 3072, dtype)
        for build in (workloads.linear, workloads.outer)
    ]
    with FlopCounterMode(display=False) as flops, Doubles() as doubles:
        for call in calls:
            call("portable")
    assert flops.get_total_flops() == 2 * (2 * 32 * 197 * 768 * 3072)
    assert doubles.largest <= 32 * 768


each_op = pytest.mark.parametrize(
    "build",
    [
        lambda: workloads.clip(3, [5, 9], torch.float32),
        lambda: workloads.squares(3, [5, 9]),
        lambda: workloads.sums(3, [5, 9]),
        lambda: workloads.noise([5, 9], torch.float16),
        lambda: workloads.linear(3, 1, 5, 9, torch.float32),
        lambda: workloads.linear(3, 2, 200, 200, torch.float32),
        lambda: workloads.outer(3, 2, 5, 9, torch.bfloat16),
        lambda: workloads.conv("squared_norms", 3, 2, 4, 5, torch.float32),
        lambda: workloads.conv("sample_grads", 3, 2, 4, 5, torch.float32),
        lambda: workloads.layer_norm(3, 4, 5, torch.float32),
        lambda: workloads.embedding(3, 4, 5, torch.float32),
    ],
)


@each_op
def test_no_op_reads_a_value(build):
    """Meta tensors have none, so an op that would wait for one raises."""
    call = workloads.prepare_call(build, "meta")
    assert all(result.is_meta for result in workloads.results(call, "portable"))


@each_op
def test_a_device_without_float64_is_never_asked_for_it(build, monkeypatch):
    call = build()
    expected = workloads.results(call, "reference")
    monkeypatch.setattr(precision, "WITHOUT_FLOAT64", ("cpu",))
    with Doubles() as doubles:
        got = workloads.results(call, "portable")
    assert not doubles.largest
    assert_agree(
        [ours.to(truth) for ours, truth in zip(got, expected, strict=True)], expected, 1e-5
    )


def test_blocks_of_samples_and_windows_of_noise(portable, monkeypatch):
    monkeypatch.setattr(numerics, "ELEMENTS_AT_ONCE", 100)
    monkeypatch.setattr(add_noise, "VALUES_AT_ONCE", 256)
    grads = [*layouts(5), torch.randn(5, 300), *torch.randn(70, 5, 2)]
    matches_reference(portable, sample_squared_norms, grads, tolerance=1e-6)
    matches_reference(portable, weighted_sum, grads[:8], torch.rand(5))
    matches_reference(portable, torch.ops.ndsgd.clip_accumulate, grads, 2.0, 0.3, torch.arange(2))
    for op in ("squared_norms", "sample_grads"):
        call = workloads.conv(op, 3, 4, 6, 5, torch.float32, groups=2)
        assert_agree(call("portable"), call("reference"), 1e-5)


@pytest.mark.skipif(bool(torch.version.hip), reason="ROCm takes the float32 path")
def test_float16_on_tensor_cores_keeps_small_weights(portable, monkeypatch):
    def cublas(a, b, out_dtype, out):
        assert a.dtype == b.dtype == torch.float16
        return torch.bmm(a.float(), b.float(), out=out)

    a, g = torch.rand(2, 20, 8).half() / 100, torch.rand(2, 20, 8).half()
    g[0] *= 6e4
    g[1] /= 100
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("bmm.dtype_out", cublas, "CPU")
        monkeypatch.setattr(numerics, "on_tensor_cores", lambda x: x.dtype == torch.float16)
        matches_reference(portable, outer_squared_norms, a, g, tolerance=1e-6)
        matches_reference(portable, weighted_weight_grad, a, g, torch.tensor([1e-7, 0.7]))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("on_host", [False, True])
def test_a_search_is_the_same_on_the_device_and_on_the_host(portable, monkeypatch, metric, on_host):
    def search(x, y):
        x = x.clone().requires_grad_()
        found, estimates = nk.knn(x, 3, y, metric=metric), nk.lid(x, 5, metric=metric)
        return *found, estimates, *torch.autograd.grad(found[0].sum() + estimates.sum(), x)

    if on_host and not cpu.targets():
        pytest.skip("the C++ extension was not built")
    monkeypatch.setattr(knn, "MOST_DIFFERENCES", 0 if on_host else 1 << 28)
    with mock.patch.object(knn.host, "knn", wraps=knn.host.knn) as host:
        matches_reference(portable, search, torch.randn(30, 7), torch.randn(50, 7), tolerance=1e-4)
    assert host.call_count == 2 * on_host
