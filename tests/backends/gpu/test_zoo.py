"""Every model of the zoo on a GPU, where many ops take other autograd nodes than on the CPU."""

import copy
import os

import pytest
import torch
from torch.nn import functional as F

from ndsgd_kernels import backends
from tests.backends.gpu.hardware import expected_backends
from tests.clipping import truth, zoo

DRY_RUN = os.environ.get("NDSGD_DRY_RUN") == "1"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 5

pytestmark = [
    pytest.mark.skipif(DEVICE == "cpu" and not DRY_RUN, reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.parametrize("name", zoo.FAST | zoo.GENERAL),
]


@pytest.fixture(autouse=True)
def _served_by_the_best_backend(monkeypatch):
    served, kernels = {}, backends.kernels

    def noting(op, device):
        module = kernels(op, device)
        if device.type == "cuda":
            served[op] = module.__package__
        return module

    monkeypatch.setattr(backends, "kernels", noting)
    yield
    assert served == {op: backends.PACKAGES[expected_backends()[op]] for op in served}


def test_float32(name):
    report = truth.check_classifier(*zoo.build(name, BATCH, DEVICE)).report()
    if name in zoo.FAST:
        assert not [each for each in report.items() if "general" in each[1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_about_as_accurate_as_a_plain_backward(name, dtype):
    if dtype == torch.bfloat16 and DEVICE == "cuda" and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bfloat16")
    model, x, y = zoo.build(name, BATCH, DEVICE)
    exact = truth.classifier_gradients(model, x, y)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256, enabled=dtype == torch.float16)

    def losses(model):
        with torch.autocast(DEVICE, dtype):
            return scaler.scale(F.cross_entropy(model(x), y, reduction="none"))

    def error(grads, wanted):
        got, want = (torch.cat([g.to_dense().flatten() for g in each]) for each in (grads, wanted))
        return ((got / scaler.get_scale() - want).norm() / want.norm()).item()

    twin, bound = copy.deepcopy(model), truth.norms_of(exact).median().item()
    factors = 1 / (truth.norms_of(exact) / bound).clamp(min=1)
    try:
        (losses(twin) * factors.float()).mean().backward()
    except (RuntimeError, NotImplementedError) as failure:
        pytest.skip(f"torch itself cannot run this model in {dtype}: {failure}")
    wanted = truth.clipped_mean(exact, bound).values()
    plain = error([p.grad for p in truth.trainable(twin).values()], wanted)
    truth.attached(model, bound, scaler=scaler)
    with torch.autocast(DEVICE, dtype):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    # The plain backward was given the exact factors, whereas ours carry the norms' rounding too.
    allowed = 3 * max(plain, torch.finfo(dtype).eps)
    assert error([p.grad for p in truth.trainable(model).values()], wanted) < allowed
