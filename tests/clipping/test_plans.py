"""A plan is kept for a graph that repeats, and never used for one that it does not fit."""

import gc

import pytest
import torch
from torch.nn import functional as F

from ndsgd_kernels.clipping import gradients
from tests.clipping import truth, zoo

N = zoo.WIDTH  # of every axis, so that no shape tells two graphs apart


@pytest.fixture
def analyses(monkeypatch):
    calls, analyse = [], gradients.analyse
    monkeypatch.setattr(gradients, "analyse", lambda *args: calls.append(1) or analyse(*args))
    return calls


def check_step(model, clipper, x):
    """Whatever the model does to its axes, `model.axis` has the samples."""
    losses = model(x).sin().movedim(model.axis, 0).flatten(1).sum(1)
    grads = truth.gradients_of(model, losses)
    model.zero_grad()
    losses.mean().backward()
    torch.testing.assert_close(clipper.norms, truth.norms_of(grads))
    truth.assert_gradients(model, truth.clipped_mean(grads, 0.5), 1e-9)


def swapped(m, x):
    m.axis = m.choice
    return x.transpose(0, m.choice)


def written(m, x):
    x = x.clone()
    x.select(m.choice, 0).add_(m.token)
    return x


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, axis):
        ctx.axis = axis
        return x.roll(1, axis)

    @staticmethod
    def backward(ctx, grad):
        return grad.roll(-1, ctx.axis), None


def indexed(m, x):
    order = torch.arange(N).roll(m.choice)
    return m.inner(x[order])[order.argsort()]


# The model's function before, and between, two layers, by `m.choice`: 0, 1 or 2.
CHANGES = {
    "a transposed input": (swapped, lambda m, x: x),
    "a transposed activation": (lambda m, x: x, swapped),
    "an axis of a softmax": (lambda m, x: x, lambda m, x: x.softmax(m.choice)),
    "an index": (lambda m, x: x, indexed),
    "an index of the input": (indexed, lambda m, x: x),
    "a branch": (lambda m, x: x, lambda m, x: m.inner(x) if m.choice else m.last(x)),
    "a write in place": (lambda m, x: x, lambda m, x: written(m, x) if m.choice else x),
    "a custom function": (lambda m, x: x, lambda m, x: x + Shift.apply(x, m.choice)),
    "a scaled product": (
        lambda m, x: x,
        lambda m, x: torch.addmm(
            m.inner.bias, x.view(-1, N), m.inner.weight, alpha=1 + m.choice
        ).view_as(x),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_changes_between_steps(name):
    before, between = CHANGES[name]
    parts = {part: zoo.square() for part in ("first", "inner", "last")}
    model = zoo.Bare(lambda m, x: m.last(between(m, m.first(before(m, x)))), **parts, token=(N,))
    model.double().axis = 0
    _, clipper = truth.attached(model, 0.5, batch_dim=0)
    for model.choice in (1, 0, 0, 1, 1 if "transposed" in name else 2, 0):
        check_step(model, clipper, torch.randn(N, N, N).double())


def test_a_graph_is_analysed_once_for_each_shape_and_set_of_trained_layers(analyses):
    model = zoo.build("self-attention", 1)[0].double()
    model.axis = 0
    _, clipper = truth.attached(model, 0.5)
    for batch, trains in [(4, True), (3, True), (4, False)] * 3:
        model.layers[0].requires_grad_(trains)
        check_step(model, clipper, zoo.sequences(batch).double())
    assert len(analyses) == 3


def test_owners_that_change():
    model, x, y = zoo.build("perceptron", 4)
    rows = truth.classifier_gradients(model, x, y)
    _, clipper = truth.attached(model)
    for owners in torch.tensor([[0, 0, 1, 1], [0, 1, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1]]):
        model.zero_grad()
        clipper.declare_batch(x, owners)
        F.cross_entropy(model(x), y).backward()
        grads = {n: torch.zeros_like(g[:2]).index_add(0, owners, g) / 2 for n, g in rows.items()}
        torch.testing.assert_close(clipper.norms, truth.norms_of(grads).float())


@pytest.mark.parametrize("name", ["self-attention", "experts", "tied head", "packed"])
def test_a_step_leaves_the_collector_nothing(name):
    model, x, y = zoo.build(name, 3)
    optimizer, _ = truth.attached(model, 0.1, 0.001)
    gc.collect()
    gc.disable()
    try:
        for step in range(4):
            if step == 2:
                gc.collect()
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        assert gc.collect() == 0
    finally:
        gc.enable()
