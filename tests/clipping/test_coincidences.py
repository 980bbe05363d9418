"""Data that looks like a constant, and sizes that equal the batch's by chance."""

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.nn.utils import prune

import ndsgd_kernels as nk
from tests.clipping import truth

B, D = 4, 6


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.net = nn.Sequential(nn.Linear(D, B), nn.Tanh(), nn.Linear(B, 3))
        self.cell = nn.GRU(D, 3, 2, batch_first=True, bidirectional=True)
        self.bag = nn.EmbeddingBag(9, D)
        self.table, self.row = nn.Parameter(torch.randn(B, D)), nn.Parameter(torch.randn(D))
        self.shift = nn.Parameter(torch.randn(()))
        self.double()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def draw(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def squares(out, axis=0):
    return (out - 1).square().movedim(axis, 0).reshape(out.shape[axis], -1).mean(1)


IDS = torch.tensor([1, 3, 3, 0])

# The model's function, and each sample's loss.
CASES = {
    "rows one by one": (
        lambda m, x: torch.stack([m.net(row * m.row) for row in x]),
        lambda m: squares(m(draw(B, D))),
    ),
    "rows picked in Python": (
        lambda m, ids: m.net(torch.stack([m.table[i] for i in ids])),
        lambda m: squares(m(IDS)),
    ),
    "one squeezed sample": (
        lambda m, x: m.net(x.squeeze(0) + m.table),
        lambda m: squares(m(draw(1, B, D))[None]),
    ),
    "one scalar result": (
        lambda m, x: x.squeeze() @ m.row + m.shift,
        lambda m: -m(draw(1, D))[None],
    ),
    "a list of samples": (
        lambda m, rows: m.net(torch.cat(rows)),
        lambda m: squares(m(list(draw(B, 1, D)))),
    ),
    "ids and offsets": (
        lambda m, ids, offsets: m.net(m.bag(ids, offsets)),
        lambda m: squares(m(IDS.repeat(2), torch.tensor([0, 1, 4, 6]))),
    ),
    "outputs and states, all square": (
        lambda m, x: m.cell(x),
        lambda m: sum(map(squares, m(draw(B, B, D)), (0, 1))),
    ),
    "the samples last": (
        lambda m, x: m.cell(x)[0].sum(2).T,
        lambda m: squares(m(draw(B, B, D)), 1),
    ),
    "a loss summed sample by sample": (
        lambda m, x: torch.stack([(row * m.row).square().sum() for row in x]),
        lambda m: m(draw(B, D)),
    ),
    "a head on detached features": (
        lambda m, x: m.net[2](m.net[0](x).detach().tanh()),
        lambda m: squares(m(draw(B, D))),
    ),
    "a scalar deviation": (
        lambda m, x: m.net(x),
        lambda m: squares(m(draw(B, D))) / m.shift.exp() + m.shift,
    ),
    "labels come first": (
        lambda m, y, x: F.cross_entropy(m.net(x), y, reduction="none"),
        lambda m: m(IDS % 3, draw(B, D)),
    ),
    "a learned deviation": (
        lambda m, x: m.net(x),
        lambda m: -Normal(m(draw(B, D)), m.row[:3].exp()).log_prob(draw(B, 3)).sum(1),
    ),
    "class centres": (
        lambda m, x: m.net(x),
        lambda m: squares(m(draw(B, D)) - m.table[IDS][:, :3]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_is_right(name):
    function, losses = CASES[name]
    model = Model(function)
    grads = truth.sample_gradients(model, losses)
    truth.check_backward(model, grads, lambda _: losses(model).mean(), tolerance=1e-9)


REFUSED = {
    "the first input broadcasts": (
        lambda m, scale, x: F.cross_entropy(m.net(scale * x), IDS % 3),
        lambda m: m(draw(1), draw(B, D)),
    ),
    "a penalty on looked-up rows": (
        lambda m, x: (m.net(x), m.table[torch.arange(B)].square().sum()),
        lambda m: sum(part.mean() for part in m(draw(B, D))),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused(name):
    function, loss = REFUSED[name]
    model = Model(function)
    truth.attached(model)
    with pytest.raises(nk.ClippingError, match="cannot tell"):
        loss(model).backward()


def test_a_penalty_on_a_pruned_weight_with_as_many_rows_as_samples():
    model = Model(lambda m, x: m.net(x))
    layer = prune.l1_unstructured(model.net[0], "weight", 0.3)
    truth.attached(model, 1e-12)
    (squares(model(draw(B, D))).mean() + layer.weight.abs().sum()).backward()
    torch.testing.assert_close(layer.weight_orig.grad, layer.weight.sign())
