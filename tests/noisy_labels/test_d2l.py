import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk
from ndsgd_kernels.noisy_labels import d2l as d2l_module


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture
def scripted(monkeypatch):
    """Makes `end_epoch(value)` measure an LID of `value`."""
    monkeypatch.setattr(d2l_module, "layer_lid", lambda model, layer, value, **_: value)


def step(model, optimizer):
    optimizer.zero_grad()
    F.cross_entropy(model(torch.randn(16, 6)), torch.randint(3, (16,))).backward()
    optimizer.step()


def turned(model, lids, **options):
    d2l = nk.D2L(model, torch.optim.SGD(model.parameters()), "2", 20, **options)
    for lid in lids:
        d2l.end_epoch(lid)
    return d2l


@pytest.mark.parametrize(
    ("lids", "options", "turn"),
    [
        ([5, 4, 5, 4, 5, 5.5], {}, None),
        ([5, 4, 5, 4, 5, 5.6], {}, 6),
        ([4, 4, 4, 4, 9], {}, None),
        ([4, 4, 4, 4, 4, 9], {"warmup": 6}, None),
        ([4, 4, 9], {"warmup": 0, "window": 2}, 3),
        ([4, 4, 4, 4, math.nan, 9], {}, None),
        ([4, 4, math.nan, 4, 4, 4, math.nan, 9], {}, 8),
    ],
)
def test_turning_point(model, scripted, lids, options, turn):
    assert turned(model, lids, **options).turning_point == turn


def test_alpha_uses_the_minimum_of_earlier_epochs(model, scripted):
    d2l = turned(model, [5, 4, 4, 4, 4, 8])
    assert d2l.alpha == pytest.approx(math.exp(-6 / 20 * 8 / 4))
    d2l.end_epoch(2.0)
    assert d2l.alpha == pytest.approx(math.exp(-7 / 20 * 2 / 4))
    d2l.end_epoch(math.nan)
    assert d2l.alpha == pytest.approx(math.exp(-7 / 20 * 2 / 4))


def test_loss_before_and_after_the_turn(model, scripted):
    logits, y = torch.randn(9, 3), torch.randint(3, (9,))
    d2l = turned(model, [4] * 5, base_loss=nk.symmetric_cross_entropy)
    assert d2l.loss(logits, y) == nk.symmetric_cross_entropy(logits, y)
    d2l.end_epoch(8.0)
    target = d2l.alpha * F.one_hot(y, 3) + (1 - d2l.alpha) * F.one_hot(logits.argmax(1), 3)
    torch.testing.assert_close(d2l.loss(logits, y), F.cross_entropy(logits, target))
    ignored = torch.cat([y[:5], torch.full((4,), -100)])
    torch.testing.assert_close(d2l.loss(logits, ignored), F.cross_entropy(logits[:5], target[:5]))


@pytest.mark.parametrize("through_a_file", [False, True])
def test_rollback_is_in_place_and_keeps_the_rate(model, scripted, through_a_file):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    d2l = nk.D2L(model, optimizer, model[2], 20)
    for _ in range(5):
        step(model, optimizer)
        d2l.end_epoch(4.0)
    weights, moments = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    if through_a_file:
        torch.save(d2l.state_dict(), file := io.BytesIO())
        d2l = nk.D2L(model, optimizer, model[2], 20)
        d2l.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    step(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.01
    moment = optimizer.state[model[0].weight]["exp_avg"]
    d2l.end_epoch(8.0)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], moments, rtol=0, atol=0)
    assert optimizer.state[model[0].weight]["exp_avg"] is moment
    assert optimizer.param_groups[0]["lr"] == 0.01


def test_end_epoch_leaves_modes_statistics_and_the_generator(model):
    model[2].eval()
    loader = DataLoader(TensorDataset(torch.randn(200, 6)), batch_size=32, shuffle=True)
    d2l = nk.D2L(model, torch.optim.SGD(model.parameters()), model[2], 7)
    generator = torch.get_rng_state()
    assert 2 < d2l.end_epoch(loader) < 8
    assert [module.training for module in model] == [True, True, False, True]
    assert model[1].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"layer": "head"}, "layer"),
        ({"layer": nn.ReLU()}, "layer"),
        ({"epochs": 0}, "epochs"),
        ({"k": 1}, "k"),
        ({"batch_size": 20}, "batch_size"),
    ],
)
def test_bad_arguments_are_named(model, options, named):
    with pytest.raises(ValueError, match=f"^{named} "):
        nk.D2L(model, torch.optim.SGD(model.parameters()), **{"layer": "2", "epochs": 5} | options)


def test_another_version_of_the_state_is_refused(model):
    d2l = turned(model, [])
    with pytest.raises(ValueError, match="version 1"):
        d2l.load_state_dict(d2l.state_dict() | {"version": 2})


def test_it_says_why_it_does_not_act():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    optimizer, loader = torch.optim.SGD(model.parameters()), [torch.randn(50, 4)]
    with pytest.warns(UserWarning, match="cannot act in 4 epochs"):
        nk.D2L(model, optimizer, "0", 4)
    d2l = nk.D2L(model, optimizer, "0", 4, warmup=0, window=2)
    for _ in range(3):
        d2l.end_epoch(loader)
    with pytest.warns(UserWarning, match="the LID never rose"):
        d2l.end_epoch(loader)
