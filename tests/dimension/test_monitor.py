import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ndsgd_kernels as nk


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(12, 3))


def batch(rows=32):
    return torch.randn(rows, 2, 5)


def lid_of(features, k=20):
    return pytest.approx(nk.lid(features.flatten(1), k).mean().item(), rel=1e-5)


def test_it_records_each_layer_and_changes_nothing(model):
    plain, batches = copy.deepcopy(model), [batch(), batch()]
    with nk.LIDMonitor(model, ["0", "3"]) as monitor:
        for x in batches:
            model(x).sum().backward()
            plain(x).sum().backward()
    model(batch())
    assert monitor.history == {
        "0": [lid_of(plain[0](x)) for x in batches],
        "3": [lid_of(plain(x)) for x in batches],
    }
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)


def test_it_skips_evaluation_and_counts_every(model):
    monitor, batches = nk.LIDMonitor(model, "3", k=5, every=2), [batch() for _ in range(3)]
    for x in batches:
        model.eval()(batch())
        model.train()(x)
    assert monitor.history["3"] == [lid_of(model.eval()(x), 5) for x in batches[::2]]


def test_short_batches_do_not_stop_training(model):
    monitor, x = nk.LIDMonitor(model, "3"), batch(7)
    output, _ = model(x), model(x[:1])
    short, single = monitor.history["3"]
    assert short == lid_of(output, 6)
    assert math.isnan(single)


def test_the_first_item_of_a_tuple_counts():
    model = nn.LSTM(5, 4, batch_first=True)
    monitor = nk.LIDMonitor(model, "")
    output, _ = model(batch())
    assert monitor.history[""] == [lid_of(output)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_is_not_a_step(model, reentrant):
    monitor = nk.LIDMonitor(model, "0")
    checkpoint(model, batch().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert len(monitor.history["0"]) == 1


def test_a_compiled_model_is_recorded_without_recompiling(model):
    monitor, compiled = nk.LIDMonitor(model, "3"), torch.compile(model, backend="eager")
    outputs = [compiled(batch())]
    with torch.compiler.set_stance("fail_on_recompile"):
        outputs += [compiled(batch()) for _ in range(3)]
    assert monitor.history["3"] == [lid_of(output) for output in outputs]


def test_it_resumes_from_its_state(model):
    first = nk.LIDMonitor(model, "3", every=2)
    model(batch())
    second = nk.LIDMonitor(model, "3", every=2)
    second.load_state_dict(first.state_dict())
    model(batch()), model(batch())
    assert len(second.history["3"]) == 2
    assert second.history == first.history
    with pytest.raises(ValueError, match="state is of layers"):
        nk.LIDMonitor(model, "0").load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="version 1"):
        second.load_state_dict(first.state_dict() | {"version": 2})


def test_beside_clipping(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    nk.attach(model, optimizer, max_grad_norm=1.0, sigma=0.0)
    monitor = nk.LIDMonitor(model, ["0", "3"])
    output = model(batch())
    nn.functional.cross_entropy(output, torch.randint(3, (32,))).backward()
    optimizer.step()
    assert monitor.history["3"] == [lid_of(output.detach())]


def test_a_copy_of_the_model_does_not_write_to_the_history(model):
    monitor = nk.LIDMonitor(model, "3")
    copy.deepcopy(model)(batch())
    assert monitor.history == {"3": []}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": ["0", "fc"]}, "layer 'fc' names none"),
        ({"layers": []}, "at least one layer"),
        ({"layers": "0", "k": 1}, "k must be"),
        ({"layers": "0", "every": 0}, "every must be"),
    ],
)
def test_a_mistake_names_its_argument_and_leaves_no_hook(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        nk.LIDMonitor(model, **arguments)
    assert not model[0]._forward_hooks
