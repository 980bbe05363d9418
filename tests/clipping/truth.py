"""What a clipped step must give, from one float64 backward per sample."""

import copy

import torch
from torch.nn import functional as F

import ndsgd_kernels as nk
from ndsgd_kernels.clipping import intercept


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def sample_gradients(model, losses):
    """Each parameter's [B, ...] gradients of `losses(twin)`, on a float64 twin of the model."""
    twin = copy.deepcopy(model).double()
    return gradients_of(twin, losses(twin))


def gradients_of(model, losses):
    parameters = trainable(model)
    rows = [
        torch.autograd.grad(
            loss, list(parameters.values()), retain_graph=True, materialize_grads=True
        )
        for loss in losses
    ]
    columns = zip(parameters, zip(*rows, strict=True), strict=True)
    return {name: torch.stack([grad.to_dense() for grad in column]) for name, column in columns}


def wide(x):
    return x.double() if x.is_floating_point() else x


def classifier_gradients(model, x, y):
    """The samples go through the model one by one."""
    pairs = list(zip(wide(x).split(1), y.split(1), strict=True))
    return sample_gradients(model, lambda twin: [F.cross_entropy(twin(a), b) for a, b in pairs])


def norms_of(grads):
    return torch.cat([g.reshape(len(g), -1) for g in grads.values()], 1).norm(dim=1)


def clipped_mean(grads, bound):
    factors = 1 / (norms_of(grads) / bound).clamp(min=1)
    return {name: torch.tensordot(factors, g, 1) / len(g) for name, g in grads.items()}


def assert_gradients(model, expected, tolerance=1e-4):
    scale = max(want.abs().max().item() for want in expected.values())
    parameters = dict(model.named_parameters())
    for name, want in expected.items():
        grad = parameters[name].grad
        got = torch.zeros_like(want) if grad is None else grad.to_dense().to(want)
        torch.testing.assert_close(
            got,
            want,
            rtol=tolerance,
            atol=tolerance * scale / 10,
            msg=lambda m, n=name: f"{n}: {m}",
        )


def attached(model, bound=1.0, sigma=0.0, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    return optimizer, nk.attach(model, optimizer, bound, sigma, **options)


def detach_all():
    for handler in intercept.handlers():
        handler.recorder.remove()
        intercept.uninstall(handler)


def check_backward(model, grads, loss, tolerance=1e-4, **options):
    """Clip half the samples of `loss(clipper)`, and compare the norms and the result."""
    norms = norms_of(grads)
    bound = 0.9 * norms.median().item()
    _, clipper = attached(model, bound, **options)
    loss(clipper).backward()
    torch.testing.assert_close(clipper.norms.to(norms), norms, rtol=tolerance, atol=0)
    assert_gradients(model, clipped_mean(grads, bound), tolerance)
    return clipper


def check_classifier(model, x, y, **options):
    grads = classifier_gradients(model, x, y)
    return check_backward(model, grads, lambda _: F.cross_entropy(model(x), y), **options)
