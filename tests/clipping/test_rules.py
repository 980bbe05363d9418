"""Each way of using a parameter gives the single-sample norms and their clipped mean."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.clipping import truth, zoo

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


# Each size but 5 is also that of another axis, where a wrong reading would keep its shape.
@pytest.mark.parametrize("batch", [1, 2, zoo.CLASSES, zoo.LENGTH, 5, zoo.WIDTH])
@pytest.mark.parametrize("name", zoo.FAST | zoo.GENERAL)
def test_matches_single_samples(name, batch):
    report = truth.check_classifier(*zoo.build(name, batch)).report()
    if name in zoo.FAST and batch > 2:
        assert not [each for each in report.items() if "general" in each[1]]


@pytest.mark.parametrize(
    "name",
    [
        *("perceptron", "reused", "tied head", "positions", "conv2d", "depthwise", "transposed"),
        *("channel norms", "row norms", "self-attention", "checkpoint", "experts", "bilinear"),
    ],
)
def test_on_every_backend(name, device):
    truth.check_classifier(*zoo.build(name, 3, device))


@pytest.mark.parametrize("name", ["self-attention", "conv2d", "channel norms", "tied head"])
def test_float64_is_kept(name):
    model, x, y = zoo.build(name, 5)
    truth.check_classifier(model.double(), truth.wide(x), y, tolerance=1e-11)


def test_report_names_the_rules():
    report = truth.check_classifier(*zoo.build("custom function", 5)).report()
    assert report["s"] == "general (ScaleShiftBackward)"
    assert report["first.weight"] == "matmul"
    report = truth.check_classifier(*zoo.build("tied head", 5)).report()
    assert report["table.weight"] == "embedding + matmul, tied"


@pytest.mark.parametrize(
    ("name", "parameter", "rule"),
    [
        ("weight norm", "layers.0.parametrizations.weight.original1", "convolution, weight norm"),
        ("spectral norm", "layers.0.parametrizations.weight.original", "matmul, normalised"),
        ("pruned", "w", "matmul, scaled"),
        ("scaled rows", "w", "matmul, scaled"),
        ("cosine head", "w", "matmul, normalised"),
        ("normalised columns", "w", "matmul, normalised"),
        ("standardised filters", "w", "convolution, standardised"),
        ("positions", "t.weight", "broadcast, shared ids"),
    ],
)
def test_derived_weights_need_no_per_sample_gradient(name, parameter, rule):
    assert truth.check_classifier(*zoo.build(name, 5)).report()[parameter] == rule


def test_reentrant_checkpoint():
    model = zoo.between(lambda m, x: m.wrap(m.inner, x), inner=zoo.square())
    x, y = zoo.sequences(5), torch.randint(3, (5,))
    model.wrap = lambda inner, x: inner(x)
    grads = truth.classifier_gradients(model, x, y)
    model.wrap = lambda inner, x: checkpoint(inner, x, use_reentrant=True)
    truth.check_backward(model, grads, lambda _: F.cross_entropy(model(x), y))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_keeps_the_forward_masks(checkpointed):
    inner = nn.Sequential(zoo.square(), nn.Dropout(), zoo.square(), nn.Dropout())
    run = (lambda m, x: checkpoint(m.a, x, use_reentrant=False)) if checkpointed else None
    model = zoo.between(run or (lambda m, x: m.a(x)), a=inner).double()
    x, y = zoo.sequences(5).double(), torch.randint(3, (5,))

    def losses(net):
        torch.manual_seed(1)
        return F.cross_entropy(net(x), y, reduction="none")

    truth.check_backward(
        model, truth.sample_gradients(model, losses), lambda _: losses(model).mean()
    )


def test_batch_norm_in_training_mode():
    """A norm is that of the sample's own copy of the weights; the update re-weights the losses."""
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()
    x, y = torch.randn(7, 4).double(), torch.randint(3, (7,))
    copies = [p.detach().expand(7, *p.shape).clone().requires_grad_() for p in model.parameters()]
    w1, b1, scale, shift, w2, b2 = copies
    hidden = F.batch_norm((w1 @ x[..., None])[..., 0] + b1, None, None, training=True)
    logits = (w2 @ (hidden * scale + shift).tanh()[..., None])[..., 0] + b2
    own = torch.autograd.grad(F.cross_entropy(logits, y, reduction="sum"), copies)
    norms = truth.norms_of(dict(enumerate(own)))
    factors = (norms.median() / norms).clamp(max=1)
    grads = truth.sample_gradients(model, lambda net: F.cross_entropy(net(x), y, reduction="none"))

    _, clipper = truth.attached(model, norms.median().item())
    F.cross_entropy(model(x), y).backward()
    torch.testing.assert_close(clipper.norms, norms)
    truth.assert_gradients(model, {n: torch.tensordot(factors, g, 1) / 7 for n, g in grads.items()})
    assert model[1].num_batches_tracked == 1


MOVES = {
    "layer": lambda m, x: m.inner(x),
    "swap": lambda m, x: m.inner(x.transpose(0, 1).tanh()).transpose(0, 1),
    "fold": lambda m, x: m.inner(x.flatten(0, 1)).view_as(x),
    "fold time first": lambda m, x: (
        m.inner(x.transpose(0, 1).flatten(0, 1)).view(-1, len(x), 6).transpose(0, 1)
    ),
    "softmax": lambda m, x: x.softmax(1) + x.amax(-1, keepdim=True),
    "roll": lambda m, x: m.inner(x.roll(1, 0)).roll(-1, 0),
    "split": lambda m, x: torch.cat(x.split(2, -1)[::-1], -1),
    "stack": lambda m, x: (torch.stack([x, x.cos()]) * m.scale).sum(0),
    "unbind": lambda m, x: torch.stack([m.inner(step) for step in x.unbind(1)]).transpose(0, 1),
    "pad": lambda m, x: F.pad(x, (0, 0, 1, 0))[:, :-1],
    "attend": lambda m, x: (x @ x.mT).softmax(-1) @ x,
    "halves": lambda m, x: torch.cat([m.inner(x[:1]), m.inner(x[1:])]),
    "doubled": lambda m, x: m.inner(torch.cat([x, x.sin()])).unflatten(0, (2, -1)).prod(0),
}


@given(st.lists(st.sampled_from(sorted(MOVES)), max_size=4), st.integers(1, 8), st.integers(1, 6))
def test_any_sequence_of_moves(moves, batch, length):
    def run(m, x):
        for move in moves:
            x = MOVES[move](m, x)
        return x

    model = zoo.between(run, inner=zoo.square(), scale=(zoo.WIDTH,)).double()
    x = torch.randn(batch, length, zoo.WIDTH).double()
    truth.check_classifier(model, x, torch.randint(3, (batch,)), tolerance=1e-9)
