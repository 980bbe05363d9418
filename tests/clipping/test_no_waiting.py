"""On an accelerator the Group's count stays on the device. Meta tensors raise on any read."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ndsgd_kernels as nk
from ndsgd_kernels.clipping import distributed
from ndsgd_kernels.clipping.step import scalars
from tests.clipping import truth, zoo
from tests.clipping.test_groups import zero_data
from tests.clipping.test_tuner import turn_after

SETTINGS = {
    "given": {"max_grad_norm": 0.3, "sigma": 0.05},
    "chosen": {},
    "bound given": {"max_grad_norm": 0.3},
    "multiplier": {"noise_multiplier": 0.1},
}
ZEROING = {
    "to None": torch.optim.Optimizer.zero_grad,
    "in place": lambda optimizer: optimizer.zero_grad(set_to_none=False),
    "without a trace": lambda optimizer: [
        p.grad.data.zero_() for p in optimizer.param_groups[0]["params"] if p.grad is not None
    ],
    "never": lambda optimizer: None,
}


def step(model, optimizer, x, y, zero, weights=None):
    zero(optimizer)
    for rows in (slice(0, 2), slice(2, None)):
        F.cross_entropy(model(x[rows]), y[rows], weights).backward()
    torch._foreach_mul_([p.grad for p in model.parameters()], 0.5)  # as clip_grad_norm_ edits them
    optimizer.step()


def step_on_meta(settings, zeroing):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
        x, y, weights = torch.empty(6, 4), torch.empty(6, dtype=torch.long), torch.empty(3)
    optimizer = torch.optim.SGD(model.parameters())
    nk.attach(model, optimizer, loss_scale=1, **SETTINGS[settings])
    return lambda: step(model, optimizer, x, y, ZEROING[zeroing], weights)


class Results(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.host_arrays, self.dtypes = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        if any(t.is_meta for t in tensors) and any(t.is_cpu and t.ndim for t in tensors):
            self.host_arrays.append(op)
        self.dtypes |= {t.dtype for t in tensors if t.is_meta}
        return result


@pytest.fixture(params=["one process", "two ranks"])
def _ranks(request, monkeypatch):
    if request.param == "one process":
        yield
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    monkeypatch.setattr(distributed, "replicas", lambda: distributed.Ranks([None], True))
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_ranks")
@pytest.mark.parametrize(
    ("settings", "zeroing"),
    [
        ("given", "to None"),
        ("given", "in place"),
        ("chosen", "in place"),
        ("multiplier", "without a trace"),
    ],
)
def test_a_step_reads_and_uploads_nothing(settings, zeroing):
    run = step_on_meta(settings, zeroing)
    run()
    with Results() as results:
        run()
        run()
    assert not results.host_arrays


@pytest.mark.parametrize(
    ("settings", "zeroing"), [*zip(SETTINGS, ZEROING, strict=True), ("given", "without a trace")]
)
def test_counting_on_the_device_gives_the_same_steps(settings, zeroing, monkeypatch):
    turn_after(monkeypatch, 2)
    results = []
    for is_on_host in (True, False):
        monkeypatch.setattr(scalars, "is_on_host", lambda _, answer=is_on_host: answer)
        torch.manual_seed(0)
        model, x, y = zoo.build("perceptron", 7)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        clipper = nk.attach(model, optimizer, loss_scale=1, **SETTINGS[settings])
        for _ in range(4):
            step(model, optimizer, x, y, ZEROING[zeroing])
        results.append([clipper.state_dict()["group"]["local"], *model.parameters()])
    torch.testing.assert_close(*results)


def test_the_device_sees_a_zeroing_that_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(scalars, "is_on_host", lambda _: False)
    model, x, y = zoo.build("perceptron", 8)
    optimizer, _ = truth.attached(model, 0.3, 0.1, loss_scale=1)
    F.cross_entropy(model(x[:3]), y[:3]).backward()
    zero_data(model)
    F.cross_entropy(model(x[3:]), y[3:]).backward()
    grads = truth.classifier_gradients(model, x[3:], y[3:])
    truth.assert_gradients(model, truth.clipped_mean(grads, 0.3))
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert not model.head.weight.grad.any()


def test_nothing_needs_float64(monkeypatch):
    """Apple's MPS has none, so meta tensors stand in for it, with its widest dtype."""
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("ndsgd_kernels") and "widest" in vars(module):
            monkeypatch.setattr(module, "widest", lambda _: torch.float32)
    with Results() as results:
        step_on_meta("chosen", "in place")()
    assert torch.float32 in results.dtypes
    assert torch.float64 not in results.dtypes
