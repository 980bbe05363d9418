"""What a user can do with the per-sample norms."""

import pytest
import torch
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth, zoo

RULES = {
    "quantile": lambda norms: (norms.median() / norms).clamp(max=1),
    "normalised": lambda norms: 1 / norms,
    "rejecting": lambda norms: norms < norms.max(),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["perceptron", "checkpoint"])
def test_a_function_from_norms_to_weights(name, rule):
    model, x, y = zoo.build(name, 7)
    grads = truth.classifier_gradients(model, x, y)
    weights = RULES[rule](truth.norms_of(grads)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    clipper = nk.attach(model, optimizer, reweight=RULES[rule])
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    truth.assert_gradients(model, {n: torch.tensordot(weights, g, 1) / 7 for n, g in grads.items()})
    torch.testing.assert_close(clipper.weights, weights.float())


def test_normalising_a_sample_without_a_gradient_adds_nothing():
    model, x, y = zoo.build("perceptron", 4)
    y[0] = -100
    nk.attach(model, reweight=RULES["normalised"])
    F.cross_entropy(model(x), y).backward()
    assert model.head.weight.grad.isfinite().all()


def test_weights_of_the_wrong_shape_are_refused():
    model, x, y = zoo.build("perceptron", 4)
    nk.attach(model, reweight=torch.median)
    with pytest.raises(ValueError, match=r"shape \[4\], got \[\]"):
        F.cross_entropy(model(x), y).backward()


@pytest.mark.parametrize("name", ["perceptron", "checkpoint"])
def test_norms_by_layer_leave_the_clipping_flat(name):
    model, x, y = zoo.build(name, 5)
    grads = truth.classifier_gradients(model, x, y)
    clipper = truth.check_classifier(model, x, y, norm_layers=["head", "head.bias"])
    wanted = {
        "head": truth.norms_of({"": grads.pop("head.weight")}),
        "head.bias": truth.norms_of({"": grads.pop("head.bias")}),
        "": truth.norms_of(grads),
    }
    torch.testing.assert_close(clipper.layer_norms, wanted, check_dtype=False, rtol=1e-4, atol=0)


def test_the_groups_norms():
    model, x, y = zoo.build("perceptron", 7)
    wanted = truth.norms_of(truth.classifier_gradients(model, x, y)).float()
    _, clipper = truth.attached(model, loss_scale=1)
    assert clipper.group_norms().shape == (0,)
    for _ in range(2):
        model.zero_grad()
        for rows in (slice(0, 2), slice(2, 7)):
            F.cross_entropy(model(x[rows]), y[rows]).backward()
        torch.testing.assert_close(clipper.group_norms(), wanted)


def test_without_an_optimizer_the_gradient_stays_plain():
    model, x, y = zoo.build("self-attention", 7)
    grads = truth.classifier_gradients(model, x, y)
    clipper, norms = nk.attach(model), []
    for rows in (slice(0, 2), slice(2, 7)):
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        norms.append(clipper.norms)
    torch.optim.SGD(model.parameters(), lr=0).step()
    torch.testing.assert_close(torch.cat(norms), truth.norms_of(grads).float())
    truth.assert_gradients(model, {n: g[:2].mean(0) + g[2:].mean(0) for n, g in grads.items()})
