"""The data of the framework tests, and what SGD must make of it, sample by sample."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth

RATE = 0.5


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))


def points(count):
    generator = torch.Generator().manual_seed(1)
    x = 3 * torch.randn(count, 5, generator=generator)
    return x, torch.randint(3, (count,), generator=generator)


def cross_entropies(x, y):
    return lambda twin, rows: [F.cross_entropy(twin(x[[i]].double()), y[[i]]) for i in rows]


def expected(model, losses, count, group_size):
    """A bound that clips about half the samples, and the weights after an epoch with it."""
    model, bound = copy.deepcopy(model), None
    for rows in torch.arange(count).split(group_size):
        grads = truth.sample_gradients(model, lambda twin, rows=rows: losses(twin, rows.tolist()))
        bound = bound or truth.norms_of(grads).median().item()
        for name, grad in truth.clipped_mean(grads, bound).items():
            model.get_parameter(name).data -= RATE * grad
    return bound, weights(model)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def assert_weights(model, wanted, tolerance=1e-5):
    torch.testing.assert_close(weights(model), wanted, rtol=0, atol=tolerance)


def turn_at_the_third_epoch(monkeypatch):
    """With these options, D2L turns at epoch 3 whatever LID it measures."""
    monkeypatch.setattr("ndsgd_kernels.D2L._jumps", lambda *_: True)
    return {"window": 2, "warmup": 2, "k": 5}


def plain_d2l_run(x, y, group_size, epochs, options):
    """What a plain loop around `D2L` gives."""
    model = perceptron()
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5)
    d2l = nk.D2L(model, optimizer, "1", epochs, **options)
    for _ in range(epochs):
        for rows in torch.arange(len(x)).split(group_size):
            optimizer.zero_grad()
            d2l.loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        d2l.end_epoch([x])
    return d2l, weights(model)


def first_lid(count):
    """The LID of the untrained perceptron's hidden layer, on one batch of all the points."""
    return nk.lid(perceptron()[:2](points(count)[0]), k=5).mean().item()


def tuned_run(count, group_size):
    """The weights after an epoch of a plain loop around `attach` with no settings."""
    model, (x, y) = perceptron(), points(count)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    nk.attach(model, optimizer)
    for rows in torch.arange(count).split(group_size):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return weights(model)
