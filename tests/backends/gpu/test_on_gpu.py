"""What only a GPU can show: races at real sizes, streams, devices, graphs and 64-bit offsets."""

import pytest
import torch

import ndsgd_kernels as nk
from ndsgd_kernels.backends import choose, info
from tests.backends.gpu.compare import assert_agree
from tests.backends.gpu.hardware import expected_backends, suits_triton
from tests.backends.gpu.steps import MODELS, clipped_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytest.importorskip("triton")
from ndsgd_kernels.backends.triton import tuning  # noqa: E402
from tests.backends.gpu.workloads import WORKLOADS, prepare, results  # noqa: E402

REPEATS = 25
needs_triton = pytest.mark.skipif(not suits_triton(), reason="Triton does not serve this GPU")


def test_the_best_backend_serves():
    print(info.describe())
    device = torch.device("cuda", 0)
    assert {op: choose(op, device)[0] for op in info.OPS} == expected_backends()


@needs_triton
@pytest.mark.parametrize("name", WORKLOADS)
def test_real_sizes_match_the_reference_every_time(name):
    call = prepare(name, "cuda")
    first, expected = results(call), results(call, "reference")
    if call.function in ("knn", "lid"):  # the last bit of a distance may swap two neighbours
        assert (first[-1] != expected[-1]).float().mean() < 1e-4
        assert_agree(first[:-1], expected[:-1], 1e-5)
    else:
        # Tensor cores truncate their sums, which shows over the 50,000 terms of a vocabulary.
        wide = first[0].itemsize > 2
        assert_agree(
            first, expected, (3e-4 if name == "linear-gram-odd" else 5e-5) if wide else None
        )
    rival, ballast = torch.cuda.Stream(), torch.randn(2048, 2048, device="cuda")
    for repeat in range(REPEATS):
        with torch.cuda.stream(rival):  # shifts the timing of the programs
            for _ in range(repeat % 3):
                ballast @ ballast
        if call.function.endswith("_backward"):  # these add with atomics
            assert_agree(results(call), first)
        else:
            assert all(map(torch.equal, results(call), first))
    rival.synchronize()


@needs_triton
@pytest.mark.parametrize("name", ["linear-gram-bf16", "linear-product-f16", "outer-f16"])
def test_tuning_keeps_the_result(name, monkeypatch):
    call = prepare(name, "cuda")
    monkeypatch.setenv("NDSGD_AUTOTUNE", "0")
    expected = results(call)
    monkeypatch.setenv("NDSGD_AUTOTUNE", "1")
    monkeypatch.setattr(tuning, "FILE", "test.txt")  # other tests share the GPU and skew the times
    monkeypatch.setattr(tuning, "_chosen", {})
    assert_agree(results(call), expected, None if expected[0].itemsize == 2 else 5e-5)
    assert tuning._chosen


def test_offsets_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GB")
    grads = torch.zeros(3, 1 << 30, dtype=torch.bfloat16, device="cuda")
    grads[2, -2:] = torch.tensor([3.0, 4.0])
    assert nk.per_sample_norms(grads).tolist() == [0, 0, 5]
    assert nk.clip_accumulate(grads, 2.5)[-3:].tolist() == [0, 1.5, 2]
    rows = grads.view(-1, 1 << 20)[:, -2:]
    distances, indices = nk.knn(rows[-1:], 2, rows)
    assert (distances.tolist(), indices.tolist()) == ([[0, 5]], [[len(rows) - 1, 0]])


@needs_triton
@pytest.mark.parametrize("name", ["linear-gram-f32", "outer-f32", "conv-grads-f32", "lid"])
def test_tf32_flags_change_nothing(name):
    call, usual = prepare(name, "cuda"), torch.get_float32_matmul_precision()
    exact = results(call)
    torch.set_float32_matmul_precision("medium")
    try:
        assert all(map(torch.equal, results(call), exact))
    finally:
        torch.set_float32_matmul_precision(usual)


def trained(name, device):
    model, step = clipped_step(name, device)
    step()
    step()
    x = next(model.parameters()).detach().flatten()[:, None].repeat(9, 1)[:600].cumsum(0)
    return [*(p.grad for p in model.parameters()), nk.knn(x, 3)[0]]


@pytest.mark.parametrize("name", MODELS)
def test_a_side_stream(name):
    expected, side = trained(name, "cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 30)  # anything sent to the default stream now runs far too late
    with torch.cuda.stream(side):
        got = [tensor.cpu() for tensor in trained(name, "cuda")]
    assert_agree(got, expected, 1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", MODELS)
def test_a_device_that_is_not_the_current_one(name):
    assert_agree(trained(name, "cuda:1"), trained(name, "cuda:0"), 1e-3)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("name", MODELS)
def test_a_clipped_step_never_waits_for_the_gpu(name):
    model, step = clipped_step(name, "cuda")
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(p.grad.isfinite().all() for p in model.parameters())


def captured(run):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        return graph, run()


@pytest.mark.parametrize("noise", ["cuda", "triton", "portable"])
@pytest.mark.parametrize("name", MODELS)
def test_each_replay_of_a_step_is_the_next_eager_step(name, noise):
    if noise != "portable" and not (suits_triton() and noise in expected_backends().values()):
        pytest.skip(f"the {noise} backend is not in use")
    (eager, eager_step), (model, step) = clipped_step(name, "cuda"), clipped_step(name, "cuda")
    with nk.backend(noise):
        eager_step()
        graph, _ = captured(step)
        for _ in range(3):
            eager_step()
            graph.replay()
            assert_agree(*([p.grad for p in m.parameters()] for m in (model, eager)), 1e-3)


def test_the_public_ops_can_be_captured():
    x = torch.randn(1000, 16, device="cuda")
    graph, (noised, estimates) = captured(lambda: (nk.clip_accumulate(x, 1.0, 1.0), nk.lid(x)))
    x.normal_()
    graph.replay()
    first = noised.clone()
    graph.replay()
    assert (noised != first).all()
    assert torch.equal(estimates, nk.lid(x))
