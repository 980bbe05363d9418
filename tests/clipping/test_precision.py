"""Autocast, loss scaling, fused optimizers and `torch.compile`."""

import copy

import pytest
import torch
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth, zoo


def relative_error(grads, wanted):
    got, want = (torch.cat([g.flatten().double() for g in each]) for each in (grads, wanted))
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize("mode", ["bfloat16 autocast", "float16 autocast", "bfloat16 model"])
@pytest.mark.parametrize(
    "name", ["self-attention", "tied head", "depthwise", "frames", "checkpoint"]
)
def test_half_precision_is_as_accurate_as_a_plain_backward(name, mode):
    model, x, y = zoo.build(name, 6)
    dtype = getattr(torch, mode.split()[0])
    if "model" in mode:
        model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
    grads = truth.classifier_gradients(model, x, y)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=dtype == torch.float16)

    def gradients():
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled="autocast" in mode):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        return [p.grad / scaler.get_scale() for p in model.parameters()]

    plain_error = relative_error(gradients(), [g.mean(0) for g in grads.values()])
    bound = truth.norms_of(grads).median().item()
    truth.attached(model, bound, scaler=scaler)
    assert relative_error(gradients(), truth.clipped_mean(grads, bound).values()) < 2 * plain_error


def test_a_scaled_loss_needs_the_scaler():
    model, x, y = zoo.build("perceptron", 4)
    truth.attached(model)
    with pytest.raises(nk.ClippingError, match="scaler"):
        (torch.amp.GradScaler("cpu").scale(F.cross_entropy(model(x), y)) / 2).backward()


def test_float16_autocast_needs_the_scaler():
    model, x, y = zoo.build("perceptron", 4)
    truth.attached(model)
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x), y)
    with pytest.raises(nk.ClippingError, match="scaler"):
        loss.backward()


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_scaled_run_with_a_skipped_step_equals_an_unscaled_one(kind, unscales_first):
    start, x, y = zoo.build("perceptron", 6)
    results = []
    for scaled in (False, True):
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, **kind if scaled else {})
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=scaled)
        clipper = nk.attach(model, optimizer, 0.3, 0.05, scaler=scaler, loss_scale=0.5, seed=0)
        for overflows in (False, True, False) if scaled else (False, False):
            optimizer.zero_grad()
            for rows in (slice(0, 2), slice(2, 6)):
                loss = F.cross_entropy(model(x[rows]), y[rows]) / 2
                scaler.scale(loss * (1e38 if overflows else 1)).backward()
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            if not overflows:
                scheduler.step()
        results.append([clipper.norms, *model.parameters()])
    torch.testing.assert_close(*results)


def test_a_compiled_training_step():
    torch.compiler.reset()
    start, x, y = zoo.build("perceptron", 5)

    def train(model, optimizer):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    results = []
    for run in (train, torch.compile(train, backend="aot_eager")):
        model = copy.deepcopy(start)
        optimizer, _ = truth.attached(model, 0.1, 0.1)
        for _ in range(3):
            run(model, optimizer)
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("way", ["before", "after", "in place", "one layer"])
@pytest.mark.parametrize("kind", ["own class", "sequential"])
def test_compiled_models(kind, way):
    torch.compiler.reset()
    model, x, y = zoo.build("perceptron", 5)
    model = model if kind == "own class" else torch.nn.Sequential(model)
    wanted = truth.clipped_mean(truth.classifier_gradients(model, x, y), 0.1)
    run = torch.compile(model, backend="aot_eager") if way == "before" else model
    _, clipper = truth.attached(run, 0.1)
    if way == "after":
        run = torch.compile(model, backend="aot_eager")
    elif way != "before":
        (model if way == "in place" else next(model.children())).compile(backend="aot_eager")
    for _ in range(2):
        model.zero_grad()
        F.cross_entropy(run(x), y).backward()
        truth.assert_gradients(model, wanted)
    assert set(clipper.report().values()) == {"matmul"}
    with torch.no_grad():
        torch.testing.assert_close(run(x), copy.deepcopy(model)(x))
