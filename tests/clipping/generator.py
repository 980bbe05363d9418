"""Seeded random models and losses of ordinary ops, whose sizes coincide on purpose.

Each axis of the running tensor has a name, and "B" holds the samples. No op mixes them, so the
truth is a loop over single samples. `python -m tests.clipping.generator 20000` runs many draws.
"""

import collections
import math
import random
import sys
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import ndsgd_kernels as nk

MOVES = []


def move(function):
    MOVES.append(function)
    return function


class Draw(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.random = pick = random.Random(seed)
        self.batch = pick.choice([1, 2, 2, 3, 3, 4, 5])
        self.parts, self.steps, self.log, self.extras = nn.ModuleList(), [], [], {}
        self.sizes, self.axes = {"B": self.batch}, ["B"]
        for _ in range(pick.choice([1, 2, 2, 3])):
            self.axes.append(self.new_axis())
        self.batch_dim = pick.choice([None, None, None, 0, 1])
        if self.batch_dim == 1:
            self.axes[:2] = self.axes[1::-1]
        self.takes_ids = pick.random() < 0.25
        self.input_shape = self.shape()
        for _ in range(pick.randint(0, 2)):
            self.add(pick.choice([permuted, scaled, joined, flipped_batch, along_an_axis]))
        self.add(embedded if self.takes_ids else linear)
        for _ in range(pick.randint(0, 5)):
            self.add(pick.choice(MOVES))
        self.last = self.part(nn.Linear(self.sizes[self.to_last()], self.size()))
        self.sizes[self.axes[-1]] = self.last.out_features
        self.form = pick.choice(["plain", "permuted", "folded", "selected", "selected first"])
        self.order = pick.sample(range(len(self.axes)), len(self.axes))
        self.extra = pick.choice([None, None, "mean", "empty", "penalty", "weights", "features"])
        self.term = pick.choice(["entropy", "squares", "linear", "huber"])
        self.is_inside, self.has_penalty = pick.random() < 0.4, pick.random() < 0.2
        self.double()

    def size(self):
        return self.random.choice([self.batch, self.batch, 2 * self.batch, 1, 2, 3, 4])

    def new_axis(self, size=None):
        name = f"a{len(self.sizes)}"
        self.sizes[name] = size or self.size()
        return name

    def shape(self):
        return [self.sizes[name] for name in self.axes]

    def other_axis(self):
        return self.random.choice([a for a, name in enumerate(self.axes) if name != "B"])

    def part(self, module):
        self.parts.append(module)
        return module

    def parameter(self, *shape):
        return self.part(nn.ParameterList([torch.randn(shape).double()]))[0]

    def add(self, function):
        self.log.append(function.__name__)
        if step := function(self):
            self.steps.append(step)

    def rearrange(self, axes):
        order = [self.axes.index(name) for name in axes]
        self.axes = list(axes)
        self.steps.append(lambda h, _: h.permute(order))

    def to_last(self):
        if self.axes[-1] == "B":
            self.rearrange(["B", *self.axes[:-1]])
        return self.axes[-1]

    def as_sequences(self, order):
        """Arranged as "BTD" or the like, with an axis added or the extra ones folded."""
        self.rearrange(["B", *(name for name in self.axes if name != "B")])
        names = {"B": "B", "T": self.new_axis(math.prod(self.shape()[1:-1])), "D": self.axes[-1]}
        self.steps.append(lambda h, _: h.reshape(len(h), -1, h.shape[-1]))
        self.axes = list(names.values())
        self.rearrange([names[letter] for letter in order])
        return self.sizes[names["D"]]

    def data(self):
        x = torch.randint(6, self.input_shape) if self.takes_ids else torch.randn(self.input_shape)
        others = {name: torch.randn(shape).double() for name, (shape, _) in self.extras.items()}
        x = x if self.takes_ids else x.double()
        return x, others, torch.randn(self.shape()).double()

    def forward(self, x, others, target):
        h = x
        for step in self.steps:
            h = step(h, others)
        rows = target.sum(-1) > 0
        out = self.last(h[rows]) if self.form == "selected first" else self.last(h)
        out = out[rows] if self.form == "selected" else self.arranged(out)
        extra = {
            None: lambda: None,
            "mean": lambda: h.mean(self.axes.index("B")),
            "empty": lambda: h[h > 1e9],
            "penalty": lambda: self.last.weight.square(),
            "weights": lambda: self.last.weight.t(),
            "features": lambda: h,
        }[self.extra]()
        return self.loss(out, extra, target) if self.is_inside else (out, extra)

    def arranged(self, tensor):
        if self.form in ("permuted", "folded"):
            tensor = tensor.permute(self.order)
        return tensor.flatten(0, 1) if self.form == "folded" else tensor

    def loss(self, out, extra, target):
        count = target.shape[self.axes.index("B")]
        is_selected = self.form.startswith("selected")
        target = target[target.sum(-1) > 0] if is_selected else self.arranged(target)
        if self.term == "entropy" and (is_selected or self.form == "plain"):
            labels = target.argmax(-1).flatten()
            total = F.cross_entropy(out.flatten(0, -2), labels, reduction="sum") + out.sum() / 9
        elif self.term == "huber":
            total = F.smooth_l1_loss(out, target, reduction="sum")
        else:
            total = (out * target).sum() if self.term == "linear" else (out - target).square().sum()
        total = total / count
        if self.extra == "mean":
            total = total + extra.sum()
        elif self.extra in ("features", "empty"):
            total = total + extra.square().sum() / count
        elif self.extra == "penalty":
            total = total + extra.sum()
        return total + self.penalty() if self.has_penalty else total

    def penalty(self):
        return sum((each - 0.5).square().sum() for each in self.last.parameters())

    def batch_loss(self, x, others, target):
        result = self(x, others, target)
        return result if self.is_inside else self.loss(*result, target)


def embedded(d):
    table = d.part(nn.Embedding(6, d.size()))
    d.axes.append(d.new_axis(table.embedding_dim))
    d.takes_floats = True
    return lambda h, _: table(h)


def is_ids(d):
    return d.takes_ids and not hasattr(d, "takes_floats")


@move
def linear(d):
    name = d.to_last()
    layer = d.part(nn.Linear(d.sizes[name], d.size(), bias=d.random.random() < 0.7).double())
    d.sizes[name], how = layer.out_features, d.random.randrange(10)
    if how == 0:
        parametrizations.weight_norm(layer)
    elif how == 1:
        prune.random_unstructured(layer, "weight", 0.3)
    elif how == 2:
        return lambda h, _: F.linear(h, F.normalize(layer.weight), layer.bias)
    elif how == 3:
        layer.requires_grad_(False)
    elif how == 4:
        return lambda h, _: checkpoint(layer, h, use_reentrant=False)
    return lambda h, _: layer(h)


@move
def product_along_an_axis(d):
    axis = d.other_axis()
    weight = d.parameter(d.size(), d.shape()[axis])
    d.sizes[d.axes[axis]] = len(weight)
    letters = "abcdefgh"[: len(d.axes)]
    equation = f"z{letters[axis]},{letters}->{letters.replace(letters[axis], 'z')}"
    if d.random.random() < 0.5:
        return lambda h, _: torch.einsum(equation, weight, h)
    return lambda h, _: (weight @ h.movedim(axis, -2)).movedim(-2, axis)


@move
def permuted(d):
    d.rearrange(d.random.sample(d.axes, len(d.axes)))


@move
def scaled(d):
    if is_ids(d):
        return lambda h, _: (h + 1) % 6
    functions = [torch.tanh, lambda h: (h - 0.5) / 2, F.gelu, lambda h: (h * 2).sigmoid_()]
    function = d.random.choice([*functions, lambda h: h + h.detach().sin()])
    return lambda h, _: function(h)


@move
def folded(d):
    d.to_last()
    layer = d.part(nn.Linear(d.shape()[-1], d.shape()[-1]))
    return lambda h, _: layer(h.reshape(-1, h.shape[-1])).view(h.shape)


@move
def along_an_axis(d):
    axis = d.other_axis()
    order = torch.randperm(d.shape()[axis])
    before = (slice(None),) * axis
    functions = [
        lambda h: h.flip(axis),
        lambda h: h.roll(1, axis),
        lambda h: h.index_select(axis, order),
        lambda h: h[(*before, order)],
        lambda h: h.sort(axis)[0],
        lambda h: torch.cat(h.split(1, axis)[::-1], axis),
    ]
    if not is_ids(d):
        functions += [lambda h: h.softmax(axis) + h, lambda h: h.cumsum(axis)]
        functions += [
            lambda h: torch.fft.fft(h, dim=axis).real,
            lambda h: h - h.mean(axis, True) / 2,
        ]
    function = d.random.choice(functions)
    return lambda h, _: function(h)


@move
def reduced(d):
    if len(d.axes) > 2:
        del d.axes[axis := d.other_axis()]
        functions = [torch.mean, torch.logsumexp, torch.amax, lambda h, a: h.select(a, -1)]
        function = d.random.choice(functions)
        return lambda h, _: function(h, axis)


@move
def joined(d):
    if len(d.axes) < 4 and d.random.random() < 0.5:
        axis = d.random.randint(0, len(d.axes))
        d.axes.insert(axis, d.new_axis(2))
        return lambda h, _: torch.stack([h, 5 - h], axis)
    axis = d.other_axis()
    d.sizes[d.axes[axis]] *= 2
    return lambda h, _: torch.cat([h, 5 - h], axis)


@move
def token(d):
    axis, shape = d.other_axis(), [1 if name == "B" else d.sizes[name] for name in d.axes]
    shape[axis] = 1
    parameter, samples = d.parameter(*shape), d.axes.index("B")
    d.sizes[d.axes[axis]] += 1

    def step(h, _):
        sizes = [h.shape[a] if a == samples else -1 for a in range(h.ndim)]
        return torch.cat([parameter.expand(sizes), h], axis)

    return step


@move
def broadcast(d):
    shape = [1 if name == "B" or d.random.random() < 0.4 else d.sizes[name] for name in d.axes]
    while shape[:1] == [1] and d.random.random() < 0.7:
        del shape[0]
    parameter = d.parameter(*shape)
    functions = [torch.add, torch.mul, lambda h, p: h / p.exp(), lambda h, p: p - h, torch.maximum]
    function = d.random.choice(functions)
    return lambda h, _: function(h, parameter)


@move
def positions(d):
    width, length = d.as_sequences("BTD"), d.shape()[1]
    table = d.part(nn.Embedding(length + 1, width))
    return lambda h, _: h + table(torch.arange(length))


@move
def normalised(d):
    width = d.sizes[d.to_last()]
    norm = d.part(d.random.choice([nn.LayerNorm, nn.RMSNorm])(width, eps=0.1))
    return lambda h, _: norm(h)


@move
def convolved(d):
    width = d.as_sequences("BDT")
    norm = d.random.choice(
        [nn.Identity(), nn.GroupNorm(1, width, 0.1), nn.BatchNorm1d(width).eval()]
    )
    layers = d.part(nn.Sequential(nn.Conv1d(width, width, 3, padding=1), norm))
    return lambda h, _: h + layers(h) if h[0].numel() > 1 else h


@move
def attended(d):
    is_batch_first = d.random.random() < 0.5
    width = d.as_sequences("BTD" if is_batch_first else "TBD")
    layer = d.part(nn.MultiheadAttention(width, 1, batch_first=is_batch_first))
    gives_weights = d.random.random() < 0.5
    return lambda h, _: h + layer(h, h, h, need_weights=gives_weights)[0]


@move
def recurrent(d):
    is_batch_first, is_two_way = d.random.random() < 0.5, d.random.random() < 0.3
    width = d.as_sequences("BTD" if is_batch_first else "TBD")
    kind, layers = d.random.choice([nn.LSTM, nn.GRU, nn.RNN]), d.random.choice([1, 1, 2])
    cell = kind(width, d.size(), layers, batch_first=is_batch_first, bidirectional=is_two_way)
    d.part(cell)
    if d.random.random() < 0.6:
        d.sizes[d.axes[-1]] = cell.hidden_size * (1 + is_two_way)
        return lambda h, _: cell(h)[0]
    d.axes = [d.new_axis(layers * (1 + is_two_way)), "B", d.new_axis(cell.hidden_size)]
    return lambda h, _: cell(h)[1][1] if kind is nn.LSTM else cell(h)[1]


@move
def flipped_batch(d):
    """The samples are out of order, or in pieces, around a layer."""
    layer = nn.Identity() if is_ids(d) else d.part(nn.Linear(*[d.sizes[d.to_last()]] * 2))
    axis, how = d.axes.index("B"), d.random.randrange(5)

    def step(h, _):
        if how == 0:
            return layer(h.flip(axis)).flip(axis)
        if how == 1:
            order = h.movedim(axis, 0).flatten(1)[:, 0].argsort()
            return layer(h.index_select(axis, order)).index_select(axis, order.argsort())
        if how == 2:
            return torch.cat([layer(part) for part in h.split(2, axis)], axis)
        if how == 3:
            return torch.stack([layer(row) for row in h.unbind(axis)], axis)
        return layer(torch.cat([h, 5 - h], axis)).chunk(2, axis)[1]

    return step


@move
def on_selected_rows(d):
    layer = d.part(nn.Linear(*[d.sizes[d.to_last()]] * 2))
    is_in_place = d.random.random() < 0.5

    def step(h, _):
        rows = h[..., 0] > 0
        if not is_in_place:
            return h + torch.zeros_like(h).masked_scatter(rows[..., None], layer(h[rows]))
        h = h.clone()
        h[rows] = layer(h[rows])
        return h

    return step


@move
def written_step_by_step(d):
    axis = d.other_axis()

    def step(h, _):
        result = torch.zeros(h.shape, dtype=h.dtype)
        for index in range(h.shape[axis]):
            result.select(axis, index).copy_(h.select(axis, index).sin())
        return result

    return step


@move
def second_input(d):
    """One with the same samples, or one that they share, perhaps with a layer of its own."""
    width, is_shared = d.sizes[d.to_last()], d.random.random() < 0.5
    layer = d.part(d.random.choice([nn.Linear(width, width), nn.Identity()]))
    name, axis = f"other{len(d.extras)}", d.axes.index("B")
    if is_shared and d.random.random() < 0.5:
        d.extras[name] = (d.size(), width), None
        return lambda h, others: h + (h @ (keys := layer(others[name])).T).softmax(-1) @ keys
    shape = [1 if is_shared and each == "B" else d.sizes[each] for each in d.axes]
    d.extras[name] = shape, None if is_shared else axis
    return lambda h, others: h * layer(others[name])


def one_sample(d, data, index):
    x, others, target = data
    axes = {name: axis for name, (_, axis) in d.extras.items()}
    own = {n: t if axes[n] is None else t.narrow(axes[n], index, 1) for n, t in others.items()}
    return x.narrow(d.batch_dim or 0, index, 1), own, target.narrow(d.axes.index("B"), index, 1)


def judge(seed):
    """ "right", "refused" or "wrong", and why. Some take a second step, to try the kept plan."""
    d = Draw(seed)
    parameters = [each for each in d.parameters() if each.requires_grad]

    def gradient(loss):
        grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return torch.cat([grad.flatten() for grad in grads])

    batches = [d.data() for _ in range(1 if seed % 4 else 2)]
    unclipped = d.has_penalty * d.penalty() + (d.extra == "penalty") * d.last.weight.square().sum()
    penalty = gradient(unclipped)
    truths = [
        torch.stack([gradient(d.batch_loss(*one_sample(d, data, i))) for i in range(d.batch)])
        - penalty
        for data in batches
    ]
    bound = 0.7 * truths[0].norm(dim=1).mean().item() + 1e-3
    clipper = nk.attach(d, torch.optim.SGD(parameters), bound, 0.0, batch_dim=d.batch_dim)
    try:
        for data, rows in zip(batches, truths, strict=True):
            d.zero_grad()
            d.batch_loss(*data).backward()
            norms = rows.norm(dim=1)
            want = (bound / norms).clamp(max=1) @ rows / d.batch + penalty
            got = torch.cat([(0 * p if p.grad is None else p.grad).flatten() for p in parameters])
            is_right = clipper.norms.shape == norms.shape
            if not (is_right and torch.allclose(clipper.norms, norms, rtol=1e-6, atol=1e-6)):
                return "wrong", f"norms {clipper.norms.tolist()} for {norms.tolist()}"
            if not torch.allclose(got, want, rtol=1e-6, atol=1e-7):
                return "wrong", "the update differs"
    except nk.ClippingError as error:
        return "refused", str(error)
    finally:
        clipper.detach()
    return "right", ""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count, start = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    verdicts = collections.Counter()
    for seed in range(start, start + count):
        try:
            verdict, why = judge(seed)
        except Exception as error:
            verdict, why = "crashed", repr(error)
        verdicts[verdict] += 1
        if verdict != "right":
            d = Draw(seed)
            print(seed, verdict, d.batch, *d.log, d.form, d.extra, "|", why[:110], flush=True)
    print(dict(verdicts))
    sys.exit(bool(verdicts["wrong"] or verdicts["crashed"] or verdicts["refused"] > count / 50))
