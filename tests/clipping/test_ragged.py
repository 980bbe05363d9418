"""Samples that are several rows or part of one: declared, or stated by the input itself."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

import ndsgd_kernels as nk
from tests.clipping import truth, zoo

LENGTHS = [2, 5, 1, 4]


def token_model():
    layers = nn.Embedding(9, 6), nn.LayerNorm(6), zoo.square(), nn.RMSNorm(6, 0.1), nn.PReLU()
    return nn.Sequential(*layers, nn.Linear(6, 3)).double()


@given(st.lists(st.integers(-1, 3), min_size=12, max_size=12), st.sampled_from([1, 2, 3, 12]))
def test_any_owners_of_tokens(owners, rows):
    model, owners = token_model(), torch.tensor(owners).view(rows, -1)
    owners[0, 0] = 3
    ids = torch.randint(9, owners.shape)

    def losses(net):
        tokens = net(ids).square().sum(2)
        return torch.stack([(tokens * (owners == sample)).sum() for sample in range(4)])

    grads = truth.sample_gradients(model, losses)
    _, clipper = truth.attached(model, 0.5)
    clipper.declare_batch(ids, owners=owners)
    losses(model).mean().backward()
    torch.testing.assert_close(clipper.norms, truth.norms_of(grads))
    truth.assert_gradients(model, truth.clipped_mean(grads, 0.5), 1e-9)
    assert not any("general" in rule for rule in clipper.report().values())


@pytest.mark.parametrize("when", ["before", "after", "before a copy"])
@pytest.mark.parametrize("name", ["perceptron", "conv2d", "self-attention", "frozen statistics"])
def test_stacked_views(name, when):
    model, x, y = zoo.build(name, 6)
    owners = torch.tensor([2, 0, 1, 1, 0, 1])
    rows = truth.classifier_gradients(model, x, y)
    grads = {n: torch.zeros_like(g[:3]).index_add(0, owners, g) / 2 for n, g in rows.items()}

    def loss(clipper):
        if when != "after":
            clipper.declare_batch(x, owners=owners)
        logits = model(x.clone() if "copy" in when else x)
        if when == "after":
            clipper.declare_batch(x, owners=owners)
        return F.cross_entropy(logits, y)

    report = truth.check_backward(model, grads, loss).report()
    assert not any("general" in rule for rule in report.values())
    assert type(x) is torch.Tensor


def test_padding_that_gets_a_gradient_is_refused():
    model, ids = token_model(), torch.randint(9, (1, 4))
    _, clipper = truth.attached(model)
    clipper.declare_batch(ids, owners=torch.tensor([[0, 1, 1, -1]]))
    with pytest.raises(nk.ClippingError, match="belong to no sample"):
        model(ids).square().mean().backward()


def test_owners_of_a_tensor_that_the_model_never_got_are_refused():
    model, x, y = zoo.build("perceptron", 4)
    _, clipper = truth.attached(model)
    loss = F.cross_entropy(model(x.clone()), y)
    clipper.declare_batch(x, owners=torch.tensor([1, 0, 3, 2]))
    with pytest.raises(nk.ClippingError, match="very tensor"):
        loss.backward()


@pytest.mark.parametrize(
    ("owners", "error"),
    [([0.0, 1.0], TypeError), ([0, 1, 2], ValueError), ([0, -2], ValueError), (0, ValueError)],
)
def test_bad_owners(owners, error):
    _, clipper = truth.attached(zoo.square())
    with pytest.raises(error, match="owners"):
        clipper.declare_batch(zoo.vectors(2), owners=owners)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_attention_over_packed_documents(fused, is_masked, checkpointed):
    """Without the mask they mix, and each gets the true gradient of its own loss, slowly."""
    owners = torch.tensor([[0, 0, 0, 1, 1], [2, 3, 3, 3, 3]])
    mask = (owners[:, :, None] != owners[:, None]) & is_masked
    layer = nn.MultiheadAttention(zoo.WIDTH, 2, batch_first=True)

    def attend(m, h):
        return m.attention(h, h, h, None, not fused, mask.repeat_interleave(2, 0))[0]

    def forward(m, x):
        if not checkpointed:
            return m.last(attend(m, m.first(x)))
        return m.last(zoo.checkpoint(attend, m, m.first(x), use_reentrant=False))

    model = zoo.Bare(forward, first=zoo.square(), attention=layer, last=zoo.square()).double()
    x = torch.randn(2, 5, zoo.WIDTH).double()

    def losses(net):
        return torch.zeros(4).double().index_add(0, owners.flatten(), net(x).sin().sum(2).flatten())

    grads = truth.sample_gradients(model, losses)
    clipper = truth.check_backward(
        model, grads, lambda c: c.declare_batch(x, owners) or losses(model).mean(), 1e-9
    )
    assert (clipper.report()["first.weight"] == "matmul") == is_masked


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packs", ["outside", "inside"])
def test_a_loss_on_the_rows_of_a_packed_sequence(kind, packs):
    def pack(rows):
        return rnn.pack_sequence(rows, enforce_sorted=False)

    def forward(m, x, lengths=None):
        if lengths is not None:
            x = rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return m.head(m.cell(x)[0].data)

    model = zoo.Bare(forward, cell=kind(3, 4, 2, bidirectional=True), head=nn.Linear(8, 2)).double()
    rows = [torch.randn(length, 3).double() for length in LENGTHS]
    inputs = [pack(rows)] if packs == "outside" else [rnn.pad_sequence(rows, True), LENGTHS]
    grads = truth.sample_gradients(model, lambda net: [net(pack([r])).sin().sum() for r in rows])
    clipper = truth.check_backward(model, grads, lambda _: model(*inputs).sin().sum() / 4, 1e-9)
    assert not any("general" in rule for rule in clipper.report().values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("end", ["padded", "values", "attention"])
def test_jagged_tensors(end):
    def forward(m, ids):
        h = m.norm(F.gelu(m.inner(m.table(ids)))) * m.scale
        if end == "attention":
            heads = h.unflatten(-1, (2, 4)).transpose(1, 2)
            h = h + F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(-2)
        if end == "padded":
            return m.head(h.to_padded_tensor(0.0).sum(1))
        return m.head(h.values())

    def nested(rows):
        return torch.nested.nested_tensor(rows, layout=torch.jagged)

    parts = {"table": nn.Embedding(9, 6), "inner": nn.Linear(6, 8), "norm": nn.LayerNorm(8)}
    model = zoo.Bare(forward, **parts, scale=(8,), head=nn.Linear(8, 2))
    rows = [torch.randint(9, (length + 1,)) for length in LENGTHS]
    grads = truth.gradients_of(model, [model(nested([row])).sin().sum() for row in rows])
    truth.check_backward(model, grads, lambda _: model(nested(rows)).sin().sum() / 4)


def test_a_list_that_may_be_samples_or_views_is_refused_and_can_be_declared():
    model = zoo.Bare(lambda m, rows: m.net(torch.stack(rows)), net=zoo.square()).double()
    rows = list(zoo.sequences(3).double())
    _, clipper = truth.attached(model)
    with pytest.raises(nk.ClippingError, match=r"holds 3 samples, or views of 4"):
        model(rows).square().mean().backward()
    clipper.detach()
    for axes, declared in (((1, 2), [3]), ((0, 2), rows)):
        grads = truth.sample_gradients(model, lambda net, a=axes: net(rows).square().mean(a))

        def loss(clipper, declared=declared):
            for each in declared:
                clipper.declare_batch(each)
            return model(rows).square().mean()

        model.zero_grad()
        truth.check_backward(model, grads, loss).detach()
