"""Clipped steps in plain PyTorch, by the two usual methods, for machines without Opacus."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from bench.step_models import loss_of

SAMPLES_AT_ONCE = 16  # ViT-B's gradients for 128 samples would take 44 GB


def _finish(optimizer, deviation):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad.add_(torch.randn_like(parameter), alpha=deviation)
    optimizer.step()


def vmap_step(model, batch, bound, deviation):
    """Forms every sample's gradient, as Opacus's hooks do."""
    model = copy.deepcopy(model)
    optimizer, parameters = (
        torch.optim.SGD(model.parameters(), 1e-4),
        dict(model.named_parameters()),
    )

    def sample_loss(values, x, y):
        return loss_of(torch.func.functional_call(model, values, x[None]), y[None])

    sample_grads = torch.vmap(torch.func.grad(sample_loss), (None, 0, 0), randomness="different")

    def step():
        optimizer.zero_grad()
        values = {name: parameter.detach() for name, parameter in parameters.items()}
        for x, y in zip(*(part.split(SAMPLES_AT_ONCE) for part in batch), strict=True):
            grads = sample_grads(values, x, y)
            norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)
            weights = 1 / (norms / bound).clamp(min=1) / len(batch[0])
            for name, parameter in parameters.items():
                total = torch.tensordot(weights, grads[name], 1)
                parameter.grad = total if parameter.grad is None else parameter.grad.add_(total)
        _finish(optimizer, deviation)

    return model, step


def _product_squares(a, g):
    a = a.to(g.dtype)
    if 2 * a.shape[1] ** 2 < a.shape[2] * g.shape[2]:
        return ((a @ a.mT).float() * (g @ g.mT)).sum((1, 2))
    return (a.mT @ g).float().square().sum((1, 2))


def _layer_squares(layer, x, g):
    """Each sample's squared norm for one layer, with its input x and output gradient g."""
    if isinstance(layer, nn.Embedding):
        x = x.expand(g.shape[:-1])
        return ((x[:, :, None] == x[:, None]) * (g @ g.mT)).sum((1, 2))
    if isinstance(layer, nn.Conv2d):
        x = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
        g = g.flatten(2).mT
    elif isinstance(layer, nn.GroupNorm):
        x, g = (t.flatten(2).mT for t in (F.group_norm(x, layer.num_groups, eps=layer.eps), g))
    else:
        if isinstance(layer, nn.LayerNorm):
            x = F.layer_norm(x, layer.normalized_shape, eps=layer.eps)
        x, g = (t.reshape(len(t), -1, t.shape[-1]) for t in (x, g))
    squares = (x * g).sum(1).square().sum(1) if layer.weight.ndim == 1 else _product_squares(x, g)
    return squares if layer.bias is None else squares + g.sum(1).float().square().sum(1)


def ghost_step(model, batch, bound, deviation):
    """Takes the norms in hooks, and then a second backward pass, as Opacus's ghost mode does.

    It leaves out bare parameters, tables that the batch shares and the cross terms of tied weights,
    so on ViT and GPT-2 it does a little less than an exact step.
    """
    model, (x, y) = copy.deepcopy(model), batch
    optimizer, outputs, squares = torch.optim.SGD(model.parameters(), 1e-4), [], []

    def watch(layer, inputs, output):
        def measure(grad):
            if outputs:
                squares.append(_layer_squares(layer, inputs[0].detach(), grad))

        if len(output) == len(x):
            outputs.append(torch.autograd.graph.get_gradient_edge(output))
            output.register_hook(measure)

    for layer in model.modules():
        if isinstance(getattr(layer, "weight", None), nn.Parameter):
            layer.register_forward_hook(watch)

    def step():
        optimizer.zero_grad()
        logits = model(x).flatten(0, -2)
        losses = F.cross_entropy(logits, y.flatten(), reduction="none").view(len(x), -1).mean(1)
        torch.autograd.backward(losses.sum(), inputs=outputs, retain_graph=True)
        norms = torch.stack(squares).sum(0).sqrt()
        outputs.clear()
        squares.clear()
        (losses / (norms / bound).clamp(min=1)).mean().backward()
        _finish(optimizer, deviation)

    return model, step
