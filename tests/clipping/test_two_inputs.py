"""A second input may hold the same samples, as captions do, or be shared, as class prompts are."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth, zoo

B = 4


def towers(finish):
    def forward(m, a, b):
        return finish(m, m.left(a), m.right(b))

    return zoo.Bare(forward, left=zoo.square(), right=zoo.square(), scale=()).double()


def symmetric_loss(pairs):
    labels = torch.arange(len(pairs))
    return F.cross_entropy(pairs, labels) + F.cross_entropy(pairs.T, labels)


def through_own_embeddings(model, a, b, loss):
    """Sample i has row i of each tower's output, and of the pairs that the temperature scales."""
    left, right = model.left(a), model.right(b)
    scales = model.scale.exp().expand(B, 1)
    parts = left, right, scales
    slopes = torch.autograd.grad(loss(left @ right.T * scales), parts, retain_graph=True)
    shares = sum((part * slope).sum(1) for part, slope in zip(parts, slopes, strict=True))
    return truth.gradients_of(model, B * shares)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("returns", ["pairs", "loss", "embeddings"])
def test_a_contrastive_loss_takes_the_fast_rules(returns, passes, monkeypatch):
    if passes == 2:
        monkeypatch.setattr(
            "ndsgd_kernels.clipping.analysis.plan.Plan.needs_second_pass", lambda *_: True
        )
    steps = [lambda m, a, b: (a, b), lambda m, a, b: (a @ b.T * m.scale.exp(),)]
    steps.append(lambda m, pairs: (symmetric_loss(pairs),))
    inside = ["embeddings", "pairs", "loss"].index(returns) + 1

    def run(m, values, steps):
        for step in steps:
            values = step(m, *values)
        return values

    model, (a, b) = towers(lambda m, *v: run(m, v, steps[:inside])), torch.randn(2, B, 6).double()
    grads = through_own_embeddings(model, a, b, symmetric_loss)
    clipper = truth.check_backward(
        model, grads, lambda _: run(model, model(a, b), steps[inside:])[0]
    )
    assert clipper.report()["right.weight"] == "matmul"


@pytest.mark.parametrize("prompts", [3, B])
def test_class_prompts_are_shared(prompts):
    model, x, texts = towers(lambda m, a, b: a @ b.T), zoo.vectors(B), zoo.vectors(prompts)
    x, texts, y = x.double(), texts.double(), torch.tensor([1, 1, 0, 2])
    grads = truth.gradients_of(model, F.cross_entropy(model(x, texts), y, reduction="none"))
    truth.check_backward(model, grads, lambda _: F.cross_entropy(model(x, texts), y))


@pytest.mark.parametrize("prompts", [3, B])
@pytest.mark.parametrize("frozen", [False, True])
def test_prompts_that_come_first_are_refused_until_the_samples_are_declared(frozen, prompts):
    model, x, texts = towers(lambda m, a, b: b @ a.T), zoo.vectors(B), zoo.vectors(prompts)
    x, texts, y = x.double(), texts.double(), torch.tensor([1, 1, 0, 2])
    model.right.requires_grad_(not frozen)
    grads = truth.gradients_of(model, F.cross_entropy(model(texts, x), y, reduction="none"))
    with pytest.raises(nk.ClippingError, match="which input holds the samples"):
        truth.check_backward(model, grads, lambda _: F.cross_entropy(model(texts, x), y))
    truth.detach_all()
    truth.check_backward(
        model, grads, lambda c: c.declare_batch(x) or F.cross_entropy(model(texts, x), y)
    )


def test_a_loss_that_does_not_show_the_pairs_is_refused_until_both_are_declared():
    model, (a, b) = towers(lambda m, a, b: a @ b.T * m.scale.exp()), torch.randn(2, B, 6).double()

    def sigmoid_loss(pairs):
        return -F.logsigmoid((2 * torch.eye(B) - 1) * pairs).sum() / B

    def loss(clipper):
        clipper.declare_batch(a)
        clipper.declare_batch(b)
        return sigmoid_loss(model(a, b))

    grads = through_own_embeddings(model, a, b, sigmoid_loss)
    with pytest.raises(nk.ClippingError, match="again, or are shared"):
        truth.check_backward(model, grads, lambda _: sigmoid_loss(model(a, b)))
    truth.detach_all()
    truth.check_backward(model, grads, loss)


def test_a_distance_between_towers_pairs_their_rows():
    model, (a, b) = towers(lambda m, a, b: (a, b)), torch.randn(2, B, 6).double()
    grads = truth.gradients_of(model, F.mse_loss(*model(a, b), reduction="none").mean(1))
    truth.check_backward(model, grads, lambda _: F.mse_loss(*model(a, b)))


def test_a_codebook_is_paired_with_detached_features():
    def forward(m, x):
        z = m.encoder(x)
        codes = m.codes(torch.cdist(z, m.codes.weight).argmin(1))
        return F.mse_loss(codes, z.detach()) + F.mse_loss(z, codes.detach()) / 4

    model = zoo.Bare(forward, encoder=zoo.square(), codes=nn.Embedding(B, 6)).double()
    x = zoo.vectors(B).double()
    grads = truth.gradients_of(model, [model(row) for row in x.split(1)])
    truth.check_backward(model, grads, lambda _: model(x))


def test_data_that_may_be_a_penalty_is_refused_and_works_inside_the_forward():
    model = zoo.Bare(lambda m, x: m.net(x).square().mean(), net=zoo.square(), centre=(1, 6))
    x = zoo.vectors(1)
    _, clipper = truth.attached(model)
    with pytest.raises(nk.ClippingError, match="penalty or the samples' own"):
        (model(x) + (model.centre - x).square().sum()).backward()
    clipper.detach()
    model.function = lambda m, x: m.net(x).square().mean() + (m.centre - x).square().sum()
    truth.check_backward(model, truth.gradients_of(model, [model(x)]), lambda _: model(x))


def test_a_penalty_that_looks_like_data_can_be_declared_to_have_no_samples():
    model, probe = zoo.square(), zoo.vectors(3)
    (plain,) = torch.autograd.grad((probe @ model.weight).norm(), model.weight)
    _, clipper = truth.attached(model, 1e-3)
    with pytest.raises(nk.ClippingError, match=r"declare_batch\(0\)"):
        (probe @ model.weight).norm().backward()
    clipper.declare_batch(0)
    (probe @ model.weight).norm().backward()
    torch.testing.assert_close(model.weight.grad, plain)


def test_data_that_left_torch_is_refused_until_an_output_is_declared():
    model = zoo.Bare(lambda m, x: m.net(torch.from_numpy(x.numpy().T.copy())), net=nn.Linear(B, 2))
    x = torch.randn(B, B)
    grads = truth.gradients_of(model, model(x).square().sum(1))
    with pytest.raises(nk.ClippingError, match="did not come from the inputs"):
        truth.check_backward(model, grads, lambda _: model(x).square().sum() / B)
    truth.detach_all()
    truth.check_backward(
        model, grads, lambda c: c.declare_batch(out := model(x)) or out.square().sum() / B
    )


@pytest.mark.parametrize("batch", [1, 2, zoo.LENGTH])
@pytest.mark.parametrize("meet", [torch.add, lambda shared, h: shared[:, :4] @ h])
def test_a_shared_first_input_is_refused_until_the_samples_are_declared(meet, batch):
    parts = {"first": zoo.square(), "last": zoo.square()}
    model = zoo.Bare(lambda m, shared, x: m.last(meet(shared, m.first(x))), **parts)
    shared, x = zoo.vectors(zoo.LENGTH), zoo.sequences(batch)
    grads = truth.gradients_of(model, model(shared, x).square().mean((1, 2)))
    with pytest.raises(nk.ClippingError, match="cannot tell"):
        truth.check_backward(model, grads, lambda _: model(shared, x).square().mean())
    truth.detach_all()
    truth.check_backward(
        model, grads, lambda c: c.declare_batch(x) or model(shared, x).square().mean()
    )
