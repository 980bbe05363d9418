"""The nodes, streams and waits that only a GPU has, with stand-ins for the GPU."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from ndsgd_kernels.clipping._torch import dispatch, recurrent
from ndsgd_kernels.clipping.execution import streams
from ndsgd_kernels.clipping.recording.tape import tensors_in
from tests.clipping import truth, zoo
from tests.clipping.gpu_nodes import gpu_nodes


def unrolled(m, x):
    state = None
    for step in x.unbind(1):
        state = m.cell(step, state)
    return torch.cat(state, 1) if isinstance(state, tuple) else state


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells_take_the_fast_rules(kind, monkeypatch):
    model, x = zoo.Custom(unrolled, cell=kind(zoo.WIDTH, 4)), zoo.sequences(4)
    y = torch.randint(3, (4,))
    grads = truth.classifier_gradients(model, x, y)
    truth.detach_all()  # so that the stand-ins go on top of the GPU's cells
    monkeypatch.setattr(recurrent, "has_fused_cells", lambda _: True)
    monkeypatch.setattr("ndsgd_kernels.clipping.analysis.probe.gradient_owners", None)
    with gpu_nodes():
        clipper = truth.check_backward(model, grads, lambda _: F.cross_entropy(model(x), y))
        clipper.detach()
    assert clipper.report()["cell.bias_hh"] == "matmul, tied"


@pytest.mark.parametrize("kind", ["cudnn_batch_norm", "miopen_batch_norm", "_fused_rms_norm"])
def test_fused_normalisations_equal_the_cpus(kind):
    def normalise(m, x):
        if "rms" in kind:
            fused = torch.ops.aten._fused_rms_norm if m.is_fused else lambda *a: [F.rms_norm(*a)]
            return fused(x, [zoo.WIDTH], m.rms, 0.1)[0]
        fused = getattr(torch, kind if m.is_fused else "native_batch_norm")
        return fused(x, m.scale, m.shift, None, None, True, 0.1, 0.1)[0]

    sizes = {"rms": (zoo.WIDTH,), "scale": (zoo.LENGTH,), "shift": (zoo.LENGTH,)}
    model, x, results = zoo.between(normalise, **sizes), zoo.sequences(zoo.LENGTH), []
    _, clipper = truth.attached(model, 0.1)
    for model.is_fused in (False, True):
        model.zero_grad()
        with gpu_nodes() if model.is_fused else torch.enable_grad():
            model(x).square().mean().backward()
        results.append([clipper.norms, model.first.weight.grad])
    torch.testing.assert_close(*results)
    assert clipper.report()["rms" if "rms" in kind else "scale"] == "normalisation"


def test_sync_batch_norm_makes_the_same_collectives_at_any_batch_size(monkeypatch):
    def network(norm):
        torch.manual_seed(0)
        return zoo.stack(*(layer for _ in range(2) for layer in (nn.Conv2d(4, 4, 1), norm(4))))

    plain, synced = network(nn.BatchNorm2d), network(nn.SyncBatchNorm)
    clippers = [truth.attached(model, 0.1)[1] for model in (plain, synced)]
    exchanges = []
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: exchanges.append(1))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for batch in (31, 32, 1, 0):
            x = zoo.pictures(batch)
            exchanges.clear()
            for model in (plain, synced):
                model.zero_grad()
                with gpu_nodes():
                    model(x).square().sum().backward()
            assert len(exchanges) == 2 * 2  # each layer, in each pass
            if batch:
                torch.testing.assert_close(
                    *(clipper.norms for clipper in clippers), rtol=1e-3, atol=0
                )
                grads = (model.layers[0].weight.grad for model in (plain, synced))
                torch.testing.assert_close(*grads)
    finally:
        dist.destroy_process_group()


@dataclass(frozen=True)
class Stream:
    name: str
    log: list
    device = torch.device("cpu")

    def __hash__(self):
        return hash(self.name)

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")


@pytest.mark.parametrize("name", ["perceptron", "like layers"])
def test_the_callers_stream_waits_for_the_forwards(name, monkeypatch):
    """Inside the pass for the norms, the current stream is the one that the forward ran on."""
    log, (model, x, y) = [], zoo.build(name, 4)
    caller, side = Stream("caller", log), Stream("side", log)
    is_in_a_pass = torch._C._current_graph_task_id
    monkeypatch.setattr(streams, "current_stream", lambda _: caller if is_in_a_pass() < 0 else side)
    model.head.weight.register_post_accumulate_grad_hook(lambda _: log.append("delivered"))
    truth.attached(model)
    F.cross_entropy(model(x), y).backward()
    assert log == ["caller waits for side", "delivered", "side waits for caller"]


def refuse_copies_from_the_host(op, args, kwargs):
    result = op(*args, **kwargs)
    devices = {each.device for each in tensors_in([args, result]) if each.ndim}
    assert len(devices) < 2, op
    return result


@pytest.mark.parametrize("pools_first", [False, True])
def test_last_token_pooling_reads_no_value(pools_first):
    """A meta tensor has no values, so reading one raises."""

    def forward(m, x, lengths):
        rows = torch.arange(len(x), device=x.device)
        if pools_first:
            return m.head(m.norm(m.first(x)[rows, lengths]))
        return m.head(m.norm(m.first(x)))[rows, lengths]

    with torch.device("meta"):
        model = zoo.Bare(forward, first=zoo.square(), norm=nn.LayerNorm(6), head=zoo.square())
        x, lengths = zoo.sequences(5), torch.randint(zoo.LENGTH, (5,))
    _, clipper = truth.attached(model)
    with dispatch.watching(refuse_copies_from_the_host):
        model(x, lengths).square().mean().backward()
    assert clipper.norms.shape == (5,)
    assert set(clipper.report().values()) == {"matmul", "normalisation"}


def test_rows_whose_owners_stay_on_the_device(monkeypatch):
    """The same path with values: nothing may look into an index that seems to be on a GPU."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    model = zoo.between(lambda m, x: x[torch.arange(len(x)), x[..., 0].argmax(1)])
    truth.check_classifier(model, zoo.sequences(5), torch.randint(3, (5,)))
