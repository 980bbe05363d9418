"""A whole clipped step on the GPU path, as far as it can be shown without a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ndsgd_kernels as nk
from ndsgd_kernels.common import precision
from tests.backends.gpu.compare import Doubles, assert_agree
from tests.backends.gpu.steps import MODELS, clipped_step


@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_give_the_reference_step(gpu, name):
    (model, step), (twin, twin_step) = clipped_step(name, gpu), clipped_step(name, "cpu")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        step()
    with nk.backend("reference"):
        twin_step()
    assert_agree(*([p.grad for p in m.parameters()] for m in (model, twin)), 1e-4)


class Transfers(TorchDispatchMode):
    """Lists the ops that mix host arrays with the device's, which waits and cannot be captured."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        arrays = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor) and t.ndim]
        if len({array.device for array in arrays}) > 1:
            self.ops.append(op)
        return result


@pytest.mark.parametrize("name", MODELS)
def test_a_step_reads_no_value_and_uploads_nothing(name):
    """Meta tensors have no values, so a step that would wait for one raises."""
    model, step = clipped_step(name, "meta")
    step()
    with Transfers() as transfers:
        step()
    assert not transfers.ops
    assert all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_a_step_needs_no_float64_on_a_device_that_has_none(name, monkeypatch):
    twin, twin_step = clipped_step(name, "cpu")
    twin_step()
    monkeypatch.setattr(precision, "WITHOUT_FLOAT64", ("cpu",))
    model, step = clipped_step(name, "cpu")
    with nk.backend("portable"), Doubles() as doubles:
        step()
    assert not doubles.largest
    assert_agree(*([p.grad for p in m.parameters()] for m in (model, twin)), 1e-4)
