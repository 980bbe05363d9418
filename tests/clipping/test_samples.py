"""What counts as a sample, and as its loss. Each case is right or is refused by name."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth, zoo


class Tagger(nn.Module):
    """Labels each token, and hands the logits to `finish`."""

    def __init__(self, finish=lambda m, logits, y: logits, time_first=False, mixes=True):
        super().__init__()
        self.finish, self.time_first = finish, time_first
        self.embed = nn.Embedding(zoo.WORDS, zoo.WIDTH)
        self.mix = nn.TransformerEncoderLayer(zoo.WIDTH, 2, 5, 0, batch_first=not time_first)
        self.mix = self.mix if mixes else zoo.square()
        self.head = nn.Linear(zoo.WIDTH, zoo.CLASSES)

    def logits(self, x):
        return self.head(self.mix(self.embed(x.T.contiguous() if self.time_first else x)))

    def forward(self, x, y=None):
        return self.finish(self, self.logits(x), y)


def tagged(batch):
    y = torch.randint(zoo.CLASSES, (batch, zoo.LENGTH))
    y[::2, 1:] = -100
    return zoo.words(batch), y


def token_loss(model, logits, y):
    return F.cross_entropy(logits.flatten(0, 1), (y.T if model.time_first else y).flatten())


def token_gradients(model, x, y):
    """A sample's loss is B times its share of the mean over the batch's labelled tokens."""

    def losses(net):
        logits = net.logits(x).transpose(0, 1) if net.time_first else net.logits(x)
        shares = F.cross_entropy(logits.mT, y, reduction="none").sum(1) / (y >= 0).sum()
        return len(x) * shares

    return truth.sample_gradients(model, losses)


RETURNS = {
    "logits": (lambda m, logits, y: logits, token_loss),
    "flat logits": (lambda m, z, y: z.flatten(0, 1), lambda m, z, y: token_loss(m, z[None], y)),
    "loss": (token_loss, lambda m, loss, y: loss),
    "both": (lambda m, z, y: {"loss": token_loss(m, z, y), "z": z}, lambda m, r, y: r["loss"]),
}


@pytest.mark.parametrize("batch", [1, 2, zoo.CLASSES, zoo.LENGTH, 5, 8])
@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("returns", RETURNS)
def test_token_losses(returns, time_first, mixes, batch):
    finish, loss = RETURNS[returns]
    model, (x, y) = Tagger(finish, time_first, mixes), tagged(batch)
    truth.check_backward(model, token_gradients(model, x, y), lambda _: loss(model, model(x, y), y))


def test_own_loss_on_selected_tokens():
    model = Tagger(lambda m, logits, y: F.cross_entropy(logits[y >= 0], y[y >= 0]))
    x, y = tagged(5)
    truth.check_backward(model, token_gradients(model, x, y), lambda _: model(x, y))


@pytest.mark.parametrize("batch", [2, 4, 5])
def test_head_on_selected_tokens(batch):
    model, (x, y) = Tagger(), tagged(batch)
    grads = token_gradients(model, x, y)
    model.forward = lambda x: F.cross_entropy(
        model.head(model.mix(model.embed(x))[y >= 0]), y[y >= 0]
    )
    report = truth.check_backward(model, grads, lambda _: model(x)).report()
    assert report["head.weight"] == "matmul"


def test_own_loss_with_batch_norm_equals_an_outer_loss():
    x, y = torch.randn(6, 4), torch.randint(3, (6,))
    results = []
    for own in (False, True):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3), nn.BatchNorm1d(3))
        model = zoo.Custom(None, net=net)
        model.forward = lambda x, net=net, own=own: F.cross_entropy(net(x), y) if own else net(x)
        _, clipper = truth.attached(model, 0.5)
        (model(x) if own else F.cross_entropy(model(x), y)).backward()
        results.append([clipper.norms, *(p.grad for p in net.parameters())])
    torch.testing.assert_close(*results)


def test_class_weights_and_no_bound_give_the_plain_gradient():
    model, x, y = zoo.build("self-attention", 6)
    y[0] = -100

    def loss():
        return F.cross_entropy(model(x), y, weight=torch.tensor([0.2, 1.0, 3.0]))

    plain = torch.autograd.grad(loss(), list(model.parameters()))
    truth.attached(model, float("inf"))
    loss().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(plain))


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(zoo.WIDTH, 5), nn.Linear(5, zoo.CLASSES)

    def forward(self, x):
        return self.head(self.cell(x)[0])


@pytest.mark.parametrize("batch", [3, zoo.LENGTH])
@pytest.mark.parametrize("batch_dim", [None, 1])
def test_time_first_input(batch, batch_dim):
    model, x = TimeFirst(), zoo.sequences(batch).transpose(0, 1)
    grads = truth.sample_gradients(model, lambda net: net(x.double()).square().mean((0, 2)))

    def check():
        truth.check_backward(model, grads, lambda _: model(x).square().mean(), batch_dim=batch_dim)

    if batch_dim is None:
        with pytest.raises(nk.ClippingError, match=r"cell.*batch_dim=1"):
            check()
    else:
        check()


@pytest.mark.parametrize(
    "mix",
    [lambda x: x - x.mean(0), lambda x: x + x.flip(0), lambda x: (x @ x.T).softmax(1) @ x],
    ids=["centred", "mixup", "attention over the batch"],
)
def test_mixed_samples_get_the_gradient_of_their_own_loss(mix):
    model = zoo.between(lambda m, x: mix(x))
    x, y = zoo.vectors(5), torch.randint(3, (5,))
    grads = truth.sample_gradients(
        model, lambda net: F.cross_entropy(net(x.double()), y, reduction="none")
    )
    truth.check_backward(model, grads, lambda _: F.cross_entropy(model(x), y))


def test_an_output_that_is_also_mixed():
    model = zoo.stack(zoo.square())
    model.forward = lambda x: (
        hidden := model.layers(x),
        model.head((hidden - hidden.mean(0))[:, 1:]),
    )
    x = zoo.vectors(4)

    def losses(net):
        hidden = net.layers(x.to(net.head.bias))
        return hidden.square().sum(1) + net.head((hidden - hidden.mean(0))[:, 1:]).square().sum(1)

    grads = truth.sample_gradients(model, losses)
    truth.check_backward(model, grads, lambda _: sum(t.square().sum() for t in model(x)) / 4)


@pytest.mark.parametrize("call", ["method", "submodule", "beside a forward"])
def test_work_outside_the_forward_needs_a_declared_batch(call):
    model, (x, y) = Tagger(), tagged(5)

    def loss():
        if call == "submodule":
            return model.head(torch.randn(5, zoo.WIDTH)).square().mean()
        direct = token_loss(model, model.logits(x), y)
        return direct if call == "method" else (direct + token_loss(model, model(x), y)) / 2

    _, clipper = truth.attached(model)
    with pytest.raises(nk.ClippingError, match=r"(embed|head)\.\w+ .*declare_batch"):
        loss().backward()
    assert all(p.grad is None for p in model.parameters())
    clipper.detach()
    if call != "submodule":
        grads = token_gradients(model, x, y)
        truth.check_backward(model, grads, lambda clipper: clipper.declare_batch(x) or loss())


def test_another_method_can_count_as_the_forward():
    model, (x, y) = Tagger(), tagged(5)
    grads = token_gradients(model, x, y)
    for call in (model.__call__, lambda x: model.logits(x)):
        model.zero_grad()
        truth.check_backward(
            model,
            grads,
            lambda _, f=call: token_loss(model, f(x), y),
            methods=["forward", "logits"],
        ).detach()


def test_a_parameter_applied_to_the_models_output():
    model, x, y = zoo.build("perceptron", 5)
    model.temperature = nn.Parameter(torch.tensor(0.7))

    def losses(net):
        return F.cross_entropy(net(x.to(net.head.bias)) / net.temperature, y, reduction="none")

    truth.check_backward(
        model, truth.sample_gradients(model, losses), lambda _: losses(model).mean()
    )


def test_a_parameter_that_scales_the_batch_loss_is_refused():
    model, x, y = zoo.build("perceptron", 5)
    model.weighting = nn.Parameter(torch.tensor(0.7))
    truth.attached(model)
    with pytest.raises(nk.ClippingError, match=r"weighting.*exclude"):
        (F.cross_entropy(model(x), y) * model.weighting).backward()


def test_a_loss_on_features_taken_by_a_hook():
    model, x, y = zoo.build("perceptron", 5)
    features = []
    model.layers[0].register_forward_hook(lambda module, args, out: features.append(out.clone()))

    def losses(net):
        logits = net(x.to(net.head.bias))
        return F.cross_entropy(logits, y, reduction="none") + features.pop().square().sum(1)

    truth.check_backward(
        model, truth.sample_gradients(model, losses), lambda _: losses(model).mean()
    )


def test_two_forwards_in_one_backward():
    model, x, y = zoo.build("perceptron", 5)

    def losses(net):
        views = (net(view.to(net.head.bias)) for view in (x, -x))
        return sum(F.cross_entropy(logits, y, reduction="none") for logits in views)

    _, clipper = truth.attached(model)
    with pytest.raises(nk.ClippingError, match=r"layers\.\d\.\w+ is used by 2 forward"):
        losses(model).mean().backward()
    clipper.detach()
    grads = truth.sample_gradients(model, losses)
    truth.check_backward(model, grads, lambda c: c.declare_batch(x) or losses(model).mean())


PENALTIES = {
    "squares": lambda ps: sum(p.square().sum() for p in ps),
    "stacked norms": lambda ps: torch.stack([p.norm(1) for p in ps]).mean(),
    "proximal": lambda ps: sum(
        ((p - torch.ones_like(p)) ** 2 * p.detach().abs()).sum() for p in ps
    ),
    "orthogonal": lambda ps: sum(torch.dist(p @ p.T, torch.eye(len(p))) for p in ps if p.ndim == 2),
    "from zeros(1)": lambda ps: sum((p.abs().sum() for p in ps), torch.zeros(1)),
    "flattened": lambda ps: nn.utils.parameters_to_vector(ps).norm(),
}


@pytest.mark.parametrize("where", ["added", "per sample", "inside", "own backward"])
@pytest.mark.parametrize("name", ["perceptron", "custom function"])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_weight_penalties_are_not_clipped(penalty, name, where):
    model, x, y = zoo.build(name, zoo.WIDTH)
    parameters = list(model.parameters())

    def term():
        return 0.1 * PENALTIES[penalty](parameters)

    expected = truth.clipped_mean(truth.classifier_gradients(model, x, y), 0.1)
    extra = torch.autograd.grad(term(), parameters, materialize_grads=True)
    if where == "inside":
        model.forward = lambda x, plain=model.forward: F.cross_entropy(plain(x), y) + term()
    truth.attached(model, 0.1)
    if where == "inside":
        model(x).backward()
    elif where == "added":
        (F.cross_entropy(model(x), y) + term()).backward()
    elif where == "per sample":
        (F.cross_entropy(model(x), y, reduction="none") + term()).mean().backward()
    else:
        term().backward()
        F.cross_entropy(model(x), y).backward()
    truth.assert_gradients(
        model, {n: g + e for (n, g), e in zip(expected.items(), extra, strict=True)}
    )


@pytest.mark.parametrize("batch", [1, 4])
def test_a_parameter_with_the_shape_of_the_batch_is_not_a_penalty(batch):
    model = zoo.Custom(lambda m, x: x + m.offsets, offsets=(batch, zoo.WIDTH))
    x, y = zoo.vectors(batch), torch.randn(batch, zoo.CLASSES)
    grads = truth.sample_gradients(model, lambda net: (net(x.double()) - y).square().mean(1))
    truth.check_backward(model, grads, lambda _: F.mse_loss(model(x), y))


def test_a_gradient_penalty_is_part_of_each_samples_loss():
    model, x, y = zoo.stack(zoo.square(), nn.Tanh()), zoo.vectors(4), torch.randint(3, (4,))

    def losses(net):
        inputs = x.to(net.head.bias, copy=True).requires_grad_()
        logits = net(inputs)
        (slope,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
        return F.cross_entropy(logits, y, reduction="none") + slope.square().sum(1)

    truth.check_backward(
        model, truth.sample_gradients(model, losses), lambda _: losses(model).mean()
    )


def test_backward_from_the_outputs():
    model, x, _ = zoo.build("perceptron", 5)
    direction = torch.randn(5, zoo.CLASSES)
    grads = truth.sample_gradients(model, lambda net: (net(x.double()) * direction).sum(1))
    truth.attached(model, 0.1)
    model(x).backward(direction / 5)
    truth.assert_gradients(model, truth.clipped_mean(grads, 0.1))


def test_the_batch_is_not_taken_from_an_input_that_broadcasts():
    class Conditioned(nn.Linear):
        def forward(self, x, shift):
            return super().forward(x + shift)

    model, x, shift = Conditioned(zoo.WIDTH, 2), zoo.vectors(5), zoo.vectors(1)
    _, clipper = truth.attached(model)
    with pytest.raises(nk.ClippingError, match="declare_batch"):
        model(shift, x).mean().backward()
    model(shift=shift, x=x).mean().backward()
    assert len(clipper.norms) == 5


def test_sparse_inputs():
    model, x = zoo.square(), zoo.vectors(5).relu()
    grads = truth.sample_gradients(model, lambda net: net(x.double()).square().mean(1))
    truth.check_backward(model, grads, lambda _: model(x.to_sparse()).square().mean())


def test_inputs_without_a_tensor_need_a_declared_batch():
    model, x, y = zoo.build("perceptron", 5)
    grads = truth.classifier_gradients(model, x, y)
    model.forward = lambda rows, plain=model.forward: plain(torch.tensor(rows))
    _, clipper = truth.attached(model, 0.1)
    with pytest.raises(nk.ClippingError, match="declare_batch"):
        F.cross_entropy(model(x.tolist()), y).backward()
    clipper.declare_batch(5)
    F.cross_entropy(model(x.tolist()), y).backward()
    truth.assert_gradients(model, truth.clipped_mean(grads, 0.1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_head_on_a_frozen_backbone(mode):
    def forward(m, x):
        with mode():
            x = m.conv(x.contiguous(memory_format=torch.channels_last))
            x = m.encoder(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])
            x = F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1)
        return m.head(x.flatten(1).clone())

    conv = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Hardswish(True), nn.MaxPool2d(2))
    encoder = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    model = zoo.Bare(forward, conv=conv, encoder=encoder).eval().requires_grad_(False)
    model.head = nn.Linear(4, 3)
    truth.check_classifier(model, zoo.pictures(4), torch.randint(3, (4,)))


def spectrogram(x):
    return torch.stft(x.flatten(1), 10, 5, window=x.new_ones(10), return_complex=True).abs().mT


# What comes before the last layer, from [B, 4, 6] to [..., 6] with the samples first.
UNRECORDED = {
    "one-hot": lambda m, x: F.one_hot((x[..., 0] > 0).long(), 6).to(x),
    "spectrogram": lambda m, x: spectrogram(x),
    "singular values": lambda m, x: torch.linalg.svdvals(x.mT @ x + torch.eye(6)),
    "membership": lambda m, x: torch.isin(x.long(), torch.tensor([0])).to(x),
    "codes": lambda m, x: m.token * m.inner(x).argmax(-1, keepdim=True),
    "a buffer": lambda m, x: (z := x.new_zeros(len(x), 5, 6), z[:, 1:].copy_(x))[0],
    "padded rows": lambda m, x: nn.utils.rnn.pad_sequence(list(map(m.inner, x)), True),
    "a token for each": lambda m, x: torch.stack([m.inner(torch.cat([m.token, r])) for r in x]),
}


@pytest.mark.parametrize("batch", [2, zoo.LENGTH])
@pytest.mark.parametrize("name", UNRECORDED)
def test_the_samples_are_followed_through(name, batch):
    parts = {"inner": zoo.square(), "last": zoo.square(), "token": (1, 6)}
    model = zoo.Bare(lambda m, x: m.last(UNRECORDED[name](m, x)), **parts).double()
    x = zoo.sequences(batch).double()
    grads = truth.gradients_of(model, [model(row).sin().sum() for row in x.split(1)])
    truth.check_backward(model, grads, lambda _: model(x).sin().sum() / batch)
