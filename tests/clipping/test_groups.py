"""What `.grad` holds between one step and the next."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth, zoo

BOUND = 0.3


def expected(model, x, y):
    return truth.clipped_mean(truth.classifier_gradients(model, x, y), BOUND)


def backward(model, x, y):
    F.cross_entropy(model(x), y).backward()


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(any),
    st.sampled_from(["perceptron", "checkpoint"]),
    st.booleans(),
)
def test_a_group_of_unequal_batches_is_one_batch(sizes, name, divided):
    model, x, y = zoo.build(name, sum(sizes))
    scale = 1 / len(sizes) if divided else 1
    truth.attached(model, BOUND, loss_scale=scale)
    seen = 0
    for size in sizes:
        rows = slice(seen, seen := seen + size)
        (F.cross_entropy(model(x[rows]), y[rows]) * scale).backward()
        if seen:
            truth.assert_gradients(model, expected(model, x[:seen], y[:seen]))


def test_a_summed_loss_gives_the_clipped_sum():
    model, x, y = zoo.build("perceptron", 7)
    truth.attached(model, BOUND, loss_reduction="sum", loss_scale=1)
    for rows in (slice(0, 2), slice(2, 7)):
        F.cross_entropy(model(x[rows]), y[rows], reduction="sum").backward()
    truth.assert_gradients(model, {name: 7 * g for name, g in expected(model, x, y).items()})


def test_a_second_backward_needs_the_loss_scale():
    model, x, y = zoo.build("perceptron", 5)
    _, clipper = truth.attached(model, BOUND)
    backward(model, x, y)
    with pytest.raises(nk.ClippingError, match="loss_scale"):
        backward(model, x, y)
    clipper.loss_scale = 1
    backward(model, x, y)
    truth.assert_gradients(model, expected(model, x, y))


def test_one_forwards_samples_are_counted_once():
    model, x, y = zoo.build("perceptron", 5)
    truth.attached(model, BOUND, loss_scale=1)
    loss = F.cross_entropy(model(x), y)
    loss.backward(retain_graph=True)
    with pytest.raises(nk.ClippingError, match="Add their losses"):
        loss.backward()
    model.zero_grad()
    loss.backward()
    truth.assert_gradients(model, expected(model, x, y))
    model.zero_grad()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def zero_data(model):
    for parameter in model.parameters():
        parameter.grad.data.zero_()


def replace_with_zeros(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)


@pytest.mark.parametrize("steps", [False, True])
@pytest.mark.parametrize(
    "zero", [nn.Module.zero_grad, lambda m: m.zero_grad(False), zero_data, replace_with_zeros]
)
def test_any_zeroing_starts_a_group(zero, steps):
    model, x, y = zoo.build("perceptron", 8)
    optimizer, _ = truth.attached(model, BOUND)
    backward(model, x[:3], y[:3])
    if steps:
        optimizer.step()
    loss = F.cross_entropy(model(x[3:]), y[3:])
    zero(model)
    loss.backward()
    truth.assert_gradients(model, expected(model, x[3:], y[3:]))


def test_samples_with_no_gradient_still_count():
    model, x, y = zoo.build("perceptron", 8)
    truth.attached(model, BOUND, loss_scale=1)
    (0 * F.cross_entropy(model(x[:2]), y[:2])).backward()
    backward(model, x[2:], y[2:])
    truth.assert_gradients(model, {n: g * 6 / 8 for n, g in expected(model, x[2:], y[2:]).items()})


def test_autograd_grad_is_plain_and_never_counts():
    model, x, y = zoo.build("perceptron", 5)
    plain = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
    truth.attached(model, BOUND)
    loss = F.cross_entropy(model(x), y)
    torch.testing.assert_close(
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True), plain
    )
    loss.backward()
    truth.assert_gradients(model, expected(model, x, y))


@pytest.mark.parametrize("trained_before", [False, True])
def test_a_gradient_from_elsewhere_is_refused(trained_before):
    model, x, y = zoo.build("perceptron", 5)
    optimizer, _ = truth.attached(model, BOUND, 0.1)
    if trained_before:
        backward(model, x, y)
        optimizer.step()
        optimizer.zero_grad()
    (model.head.bias.grad,) = torch.autograd.grad(F.cross_entropy(model(x), y), model.head.bias)
    with pytest.raises(nk.ClippingError, match=r"head\.bias did not come from backward"):
        optimizer.step()


def test_a_gradient_added_in_place_from_elsewhere_is_refused():
    model, x, y = zoo.build("perceptron", 5)
    optimizer, _ = truth.attached(model, BOUND)
    backward(model, x, y)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    model.head.bias.grad += 1
    with pytest.raises(nk.ClippingError, match="did not come from backward"):
        optimizer.step()


@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_that_no_optimizer_steps_do_not_hold_the_group_open(frozen):
    model, x, y = zoo.build("perceptron", 5)
    truth.attached(model, BOUND)
    backward(model, x, y)
    model.layers.requires_grad_(not frozen)
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0)
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        backward(model, x, y)
        truth.assert_gradients(model, {"head.bias": expected(model, x, y)["head.bias"]})


def test_edits_survive_the_step():
    model, x, y = zoo.build("perceptron", 5)
    optimizer, _ = truth.attached(model, BOUND)
    wanted = expected(model, x, y)
    backward(model, x, y)
    model.head.bias.grad = None
    model.head.weight.grad.mul_(3)
    optimizer.step()
    assert model.head.bias.grad is None
    truth.assert_gradients(model, {"head.weight": 3 * wanted["head.weight"]})


def test_an_empty_batch_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 3))
    before = [p.clone() for p in model.parameters()]
    optimizer, clipper = truth.attached(model, BOUND, 0.5)
    backward(model, torch.empty(0, 4), torch.empty(0, dtype=torch.long))
    optimizer.step()
    assert clipper.norms.shape == (0,)
    assert clipper.clipped_share == 0
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_a_step_after_an_exception(fails_in):
    model, x, y = zoo.build("perceptron", 5)
    optimizer, _ = truth.attached(model, BOUND)

    def fail(*_):
        raise KeyError("midway")

    def fail_later(module, args):
        args[0].register_hook(fail)

    hook = model.head.register_forward_pre_hook(fail if fails_in == "forward" else fail_later)
    with pytest.raises(KeyError, match="midway"):
        backward(model, x, y)
    hook.remove()
    optimizer.zero_grad()
    backward(model, x, y)
    truth.assert_gradients(model, expected(model, x, y))


def test_optimizers_share_one_group():
    model, x, y = zoo.build("perceptron", 5)
    optimizers = [torch.optim.SGD(part.parameters(), lr=0) for part in (model.layers, model.head)]
    clipper = nk.attach(model, optimizers, BOUND, 0.0)
    backward(model, x, y)
    for optimizer in optimizers:
        optimizer.step()
    truth.assert_gradients(model, expected(model, x, y))
    assert clipper.steps == 1
    optimizers[0].zero_grad()
    with pytest.raises(nk.ClippingError, match=r"head\.\w+ still holds"):
        backward(model, x, y)


def test_poisson_groups_divide_by_the_expected_size():
    model, x, y = zoo.build("perceptron", 5)
    truth.attached(model, BOUND, expected_group_size=8)
    backward(model, x, y)
    truth.assert_gradients(model, {n: g * 5 / 8 for n, g in expected(model, x, y).items()})


def test_poisson_sampler_takes_each_sample_independently():
    sampler = nk.PoissonSampler(50, 2, torch.Generator().manual_seed(0))
    groups = [group for _ in range(200) for group in sampler]
    assert len(groups) == 200 * 25
    assert all(group == sorted(set(group)) for group in groups)
    sizes = torch.tensor([len(group) for group in groups]).double()
    assert sizes.mean() == pytest.approx(2, abs=0.06)
    assert sizes.var() == pytest.approx(2 * 0.96, abs=0.13)
    assert (sizes == 0).double().mean() == pytest.approx(0.96**50, abs=0.015)
    counts = torch.tensor([index for group in groups for index in group]).bincount()
    assert len(counts) == 50
    assert (counts - 200).abs().max() < 4 * 200**0.5
