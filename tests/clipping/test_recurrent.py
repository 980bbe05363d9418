"""The recurrent layers of an attached model give torch's own results, and exact norms."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import rnn

import ndsgd_kernels as nk
from tests.clipping import truth, zoo

KINDS = [nn.LSTM, nn.GRU, nn.RNN, lambda *a, **k: nn.RNN(*a, nonlinearity="relu", **k)]


def forward(m, x, lengths):
    """Every output is used, the padding too, and the initial state is learned."""
    start = m.start.expand(-1, len(x), -1).contiguous()
    state = (start, start.cos()) if isinstance(m.cell, nn.LSTM) else start
    if lengths is None:
        out, last = m.cell(x, state)
    else:
        out, last = m.cell(rnn.pack_padded_sequence(x, lengths, True, False), state)
        out = rnn.pad_packed_sequence(out, True, 0.5, x.size(1))[0]
    finals = torch.cat(last) if isinstance(last, tuple) else last
    return m.head(out).sin().sum((1, 2)) + finals.square().sum((0, 2))


@pytest.mark.parametrize("kind", KINDS, ids=["LSTM", "GRU", "tanh", "relu"])
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), *[st.booleans()] * 4)
def test_equals_torchs_layer(kind, lengths, is_packed, is_two_way, is_deep, has_bias):
    cell = kind(3, 4, 1 + is_deep, bias=has_bias, batch_first=True, bidirectional=is_two_way)
    start, head = ((1 + is_deep) * (1 + is_two_way), 1, 4), nn.Linear(4 + 4 * is_two_way, 2)
    model = zoo.Bare(forward, cell=cell, start=start, head=head).double()
    inputs = torch.randn(len(lengths), 4, 3).double(), lengths if is_packed else None
    plain = model(*inputs)
    grads = truth.gradients_of(model, plain)
    clipper = truth.check_backward(model, grads, lambda _: model(*inputs).mean(), 1e-9)
    assert clipper.report()["cell.weight_hh_l0"] == "recurrent"
    attached = model(*inputs)
    torch.testing.assert_close(attached, plain)
    torch.testing.assert_close(truth.gradients_of(model, attached), grads)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("how", ["projected", "partly frozen", "frozen"])
def test_other_layers_are_unrolled(how):
    cell = nn.LSTM(zoo.WIDTH, 4, batch_first=True, proj_size=2 * (how == "projected"))
    cell.requires_grad_(how != "frozen").weight_ih_l0.requires_grad_(how == "projected")
    model = zoo.Custom(lambda m, x: m.cell(x)[0], cell=cell)
    truth.check_classifier(model, zoo.sequences(4), torch.randint(3, (4,)))


def test_a_second_derivative_needs_the_unrolled_layer():
    model = zoo.Bare(lambda m, x: m.cell(x)[0], cell=nn.GRU(zoo.WIDTH, 2, batch_first=True))
    x = zoo.sequences(3).requires_grad_()

    def losses():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum((1, 2)) + model(x).sum((1, 2))

    grads = truth.gradients_of(model, losses())
    _, clipper = truth.attached(model)
    with pytest.raises(nk.ClippingError, match=r"cudnn\.flags"):
        losses()
    clipper.detach()
    with torch.backends.cudnn.flags(enabled=False):
        truth.check_backward(model, grads, lambda c: c.declare_batch(x) or losses().mean())


def test_one_time_step_is_not_taken_for_one_sample():
    model = zoo.Bare(lambda m, x: m.cell(x)[0], cell=nn.LSTM(zoo.WIDTH, 2))
    truth.attached(model)
    with pytest.raises(nk.ClippingError, match="batch_dim=1"):
        model(zoo.sequences(1)).mean().backward()
