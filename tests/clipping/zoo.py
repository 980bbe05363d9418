"""Small classifiers, one for each way of using a parameter or of moving the samples about."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

CLASSES, LENGTH, WIDTH, WORDS = 3, 4, 6, 9


class Bare(nn.Module):
    """`function(self, *inputs)` over named parts. A shape stands for a parameter."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Custom(Bare):
    """The same, pooled into a linear head."""

    def __init__(self, function, **parts):
        super().__init__(function, **parts)
        self.head = nn.Linear(5, CLASSES)

    def forward(self, x):
        return self.head(F.adaptive_avg_pool1d(self.function(self, x).sin().flatten(1), 5))


def stack(*layers):
    return Custom(lambda m, x: m.layers(x), layers=nn.Sequential(*layers))


def square(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def between(function, **parts):
    """The function sits between two layers, so the first one's gradient passes through it."""
    return Custom(
        lambda m, x: m.last(function(m, m.first(x))), first=square(), last=square(), **parts
    )


class ScaleShift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shift, scale):
        ctx.save_for_backward(x, scale)
        return x * scale + shift

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * scale, None, (grad * x).flatten(0, -2).sum(0)


class Scrub(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.nan_to_num()


def experts(m, x):
    rows = x.flatten(0, 1)
    weights, choices = m.gate(rows).softmax(-1).max(-1)
    out = torch.zeros_like(rows)
    for index, expert in enumerate(m.experts):
        chosen = (choices == index).nonzero()[:, 0]
        out = out.index_add(0, chosen, expert(rows[chosen]) * weights[chosen, None])
    return out.view_as(x)


def sorted_batch(m, x):
    order = x[:, 0, 0].argsort()
    return m.inner(x[order])[order.argsort()]


def packed(m, x):
    lengths = 1 + (x[:, :, 0] > 0).sum(1).clamp(max=LENGTH - 1).cpu()
    sequence = rnn.pack_padded_sequence(m.first(x), lengths, True, enforce_sorted=False)
    return rnn.pad_packed_sequence(m.cell(sequence)[0], True, total_length=LENGTH)[0]


def written_in_place(m, x):
    x = x.clone()
    x[:, 0] = m.token
    x[:, 1:3] += m.inner(x[:, 2:].clone())
    return x


def tied_head():
    table = nn.Embedding(WORDS, WIDTH, padding_idx=0)
    return Custom(
        lambda m, x: F.linear(m.mix(m.table(x)), m.table.weight), table=table, mix=square()
    )


def bags(m, x):
    offsets = torch.arange(0, x.numel(), LENGTH, device=x.device)
    return m.bag(x.flatten(), offsets, x.flatten().to(m.bag.weight.dtype).cos())


def frames(m, x):
    return m.norm(m.conv(x.reshape(-1, 2, 7, 6))).reshape(len(x), -1)


def standardised(m, x):
    gain = (m.gain * 0.3).view(-1)
    weight = F.batch_norm(m.w.reshape(1, 6, -1), None, None, gain, training=True, eps=0.1)
    return F.conv2d(x, weight.reshape_as(m.w), groups=2)


def with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm.eval()


def vectors(batch):
    return torch.randn(batch, WIDTH)


def sequences(batch):
    return torch.randn(batch, LENGTH, WIDTH)


def pictures(batch):
    return torch.randn(batch, 4, 7, 6)


def words(batch):
    return torch.randint(WORDS, (batch, LENGTH))


# fmt: off
# Every parameter of these takes a fast rule.
FAST = {
    "perceptron": (vectors, lambda: stack(square(), nn.ReLU(True), square(bias=False))),
    "in-place on a view": (sequences, lambda: stack(square(), nn.ReLU(True), square())),
    "long sequence": (lambda n: torch.randn(n, 3, 9, WIDTH), lambda: stack(square(), square())),
    "time first": (sequences, lambda: between(lambda m, x: m.inner(x.transpose(0, 1)).transpose(0, 1), inner=square())),
    "weight on the left": (sequences, lambda: between(lambda m, x: m.w @ x, w=(LENGTH, LENGTH))),
    "columns are samples": (vectors, lambda: between(lambda m, x: (m.w @ x.T).T, w=(WIDTH, WIDTH))),
    "vector product": (sequences, lambda: between(lambda m, x: x * (x @ m.v)[..., None], v=(WIDTH,))),
    "scaled addmm": (vectors, lambda: between(lambda m, x: torch.addmm(m.b, x, m.w, beta=2, alpha=0.3), w=(WIDTH, WIDTH), b=(1, WIDTH))),
    "einsum": (sequences, lambda: between(lambda m, x: torch.einsum("btd,ed->bte", x, m.w), w=(WIDTH, WIDTH))),
    "einsum per position": (sequences, lambda: between(lambda m, x: torch.einsum("btd,tde->bte", x, m.w), w=(LENGTH, WIDTH, WIDTH))),
    "reused": (sequences, lambda: between(lambda m, x: m.first(x.tanh()) @ m.last.weight)),
    "weight norm": (pictures, lambda: stack(parametrizations.weight_norm(nn.Conv2d(4, 3, 2)))),
    "weight norm of a matrix": (sequences, lambda: stack(parametrizations.weight_norm(square()))),
    "pruned": (vectors, lambda: between(lambda m, x: F.linear(x, m.w * (m.w > 0)), w=(WIDTH, WIDTH))),
    "pruned, in sequence": (sequences, lambda: between(lambda m, x: x @ (m.w * (m.w > 0)), w=(WIDTH, WIDTH))),
    "pruned filters": (pictures, lambda: Custom(lambda m, x: F.conv2d(x, m.w * (m.w > 0)), w=(3, 4, 2, 2))),
    "scaled rows": (sequences, lambda: between(lambda m, x: F.linear(x, m.g.exp() * m.w) + F.linear(x, m.v / 3), w=(WIDTH, WIDTH), g=(WIDTH, 1), v=(WIDTH, WIDTH))),
    "cosine head": (vectors, lambda: between(lambda m, x: F.linear(F.normalize(x), F.normalize(m.w)), w=(WIDTH, WIDTH))),
    "normalised columns": (vectors, lambda: between(lambda m, x: x @ F.normalize(m.w, dim=0), w=(WIDTH, WIDTH))),
    "standardised filters": (pictures, lambda: Custom(standardised, w=(6, 2, 5, 5), gain=(6, 1, 1, 1))),
    "bilinear": (vectors, lambda: between(lambda m, x: m.b(x, x.cos()), b=nn.Bilinear(WIDTH, WIDTH, WIDTH))),
    "shifted scale": (sequences, lambda: between(lambda m, x: x * (1 + m.w), w=(WIDTH,))),
    "pooled channels last": (pictures, lambda: Custom(lambda m, x: F.adaptive_avg_pool2d(m.c(x.contiguous(memory_format=torch.channels_last)), 1), c=nn.Conv2d(4, 6, 3))),
    "like layers": (sequences, lambda: stack(*(nn.Sequential(square(), nn.LayerNorm(WIDTH), nn.Tanh(), nn.RMSNorm(WIDTH, 0.1)) for _ in range(3)))),
    "bags of a sample": (words, lambda: Custom(lambda m, x: m.bag(x.view(-1, 2)).view(len(x), -1), bag=nn.EmbeddingBag(WORDS, WIDTH))),
    "spectral norm": (vectors, lambda: stack(parametrizations.spectral_norm(square()).eval())),
    "tied head": (words, tied_head),
    "table used twice": (words, lambda: Custom(lambda m, x: m.t(x) * m.t(x.flip(1)), t=nn.Embedding(WORDS, WIDTH))),
    "sparse table": (words, lambda: stack(nn.Embedding(WORDS, WIDTH, sparse=True))),
    "selected rows": (words, lambda: Custom(lambda m, x: m.t.index_select(0, x[:, 0]) + m.b[x[:, 1:2]], t=(WORDS, WIDTH), b=(WORDS,))),
    "bag of words": (words, lambda: stack(nn.EmbeddingBag(WORDS, WIDTH, padding_idx=2))),
    "weighted bags": (words, lambda: Custom(bags, bag=nn.EmbeddingBag(WORDS, WIDTH, mode="sum"))),
    "positions": (sequences, lambda: between(lambda m, x: x + m.t(torch.arange(LENGTH, device=x.device)) - m.p[:LENGTH], t=nn.Embedding(WORDS, WIDTH), p=(WORDS, WIDTH))),
    "tokens": (sequences, lambda: between(lambda m, x: torch.cat([m.a.expand(len(x), 1, -1), x, m.b.repeat(len(x), 2, 1)], 1), a=(WIDTH,), b=(1, 2, WIDTH))),
    "scales": (sequences, lambda: between(lambda m, x: m.a / (2 + x.cos()) * m.b / m.c.exp(), a=(WIDTH,), b=(LENGTH, 1), c=())),
    "indexed table": (words, lambda: Custom(lambda m, x: m.t[x - 3], t=(WORDS, WIDTH))),
    "mask token": (sequences, lambda: between(lambda m, x: torch.where(x[..., :1] > 0, m.t, x), t=(WIDTH,))),
    "response norm": (sequences, lambda: between(lambda m, x: torch.addcmul(m.b, m.w, x, value=2), w=(WIDTH,), b=(WIDTH,))),
    "repeated table": (sequences, lambda: between(lambda m, x: x.flatten(0, 1).mul(m.inner(m.p).repeat(len(x), 1)).view_as(x), p=(LENGTH, WIDTH), inner=square())),
    "prelu": (pictures, lambda: stack(nn.Conv2d(4, 3, 1), nn.PReLU(3), nn.PReLU())),
    "conv1d": (sequences, lambda: stack(nn.Conv1d(LENGTH, 6, 2, dilation=2, groups=2), nn.MaxPool1d(2))),
    "conv2d": (pictures, lambda: stack(nn.Conv2d(4, 20, 3, 2, 1), nn.Conv2d(20, 20, (2, 3), padding="same", padding_mode="circular"))),
    "depthwise": (pictures, lambda: stack(nn.Conv2d(4, 4, 3, groups=4), nn.Upsample(scale_factor=2))),
    "conv3d": (lambda n: pictures(n)[:, None], lambda: stack(nn.Conv3d(1, 2, (2, 3, 1)))),
    "transposed": (pictures, lambda: stack(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2))),
    "conv reused": (pictures, lambda: Custom(lambda m, x: m.c(m.c(x).tanh()), c=nn.Conv2d(4, 4, 3))),
    "frames": (pictures, lambda: Custom(frames, conv=nn.Conv2d(2, 4, 3), norm=nn.GroupNorm(2, 4))),
    "channel norms": (pictures, lambda: stack(nn.GroupNorm(2, 4), nn.Conv2d(4, 3, 2), nn.InstanceNorm2d(3, affine=True))),
    "row norms": (sequences, lambda: stack(nn.LayerNorm((LENGTH, WIDTH)), square(), nn.RMSNorm(WIDTH, 1e-5), nn.LayerNorm(WIDTH, bias=False))),
    "frozen statistics": (pictures, lambda: stack(nn.Conv2d(4, 3, 2), with_statistics(nn.BatchNorm2d(3)))),
    "self-attention": (sequences, lambda: stack(square(), nn.TransformerEncoderLayer(WIDTH, 2, 7, 0, batch_first=True))),
    "cross-attention": (sequences, lambda: between(lambda m, x: m.a(m.q.expand(len(x), -1, -1), x, x)[0], q=(1, 2, WIDTH), a=nn.MultiheadAttention(WIDTH, 3, batch_first=True))),
    "recurrent": (sequences, lambda: between(lambda m, x: m.r(x)[0], r=nn.GRU(WIDTH, 3, 2, batch_first=True, bidirectional=True))),
    "lstm": (sequences, lambda: between(lambda m, x: m.r(x)[1][0][-1], r=nn.LSTM(WIDTH, WIDTH, 2, batch_first=True))),
    "lstm first": (sequences, lambda: Custom(lambda m, x: m.r(x)[0], r=nn.LSTM(WIDTH, 2, batch_first=True))),
    "packed": (sequences, lambda: Custom(packed, first=square(), cell=nn.GRU(WIDTH, 2, batch_first=True))),
    "checkpoint": (sequences, lambda: between(lambda m, x: checkpoint(lambda x: m.a(x).relu_() @ m.w.tanh(), x, use_reentrant=False), a=square(), w=(WIDTH, WIDTH))),
    "checkpointed block": (sequences, lambda: between(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=nn.Sequential(nn.LayerNorm(WIDTH), square(), nn.GELU()))),
    "last token": (sequences, lambda: between(lambda m, x: x[torch.arange(len(x)), x[..., 0].argmax(1)])),
    "flipped batch": (sequences, lambda: between(lambda m, x: m.inner(x.flip(0)).flip(0), inner=square())),
    "sorted batch": (sequences, lambda: between(sorted_batch, inner=nn.Sequential(nn.LayerNorm(WIDTH), nn.Conv1d(LENGTH, 2, 1)))),
    "experts": (sequences, lambda: between(experts, gate=nn.Linear(WIDTH, 3), experts=nn.ModuleList(square() for _ in range(3)))),
    "fourier": (sequences, lambda: between(lambda m, x: torch.fft.fft2(x).real)),
}

# At least one parameter of these may need the general rule.
GENERAL = {
    "custom function": (sequences, lambda: between(lambda m, x: ScaleShift.apply(x, 0.5, m.s), s=(WIDTH,))),
    "indexed twice": (words, lambda: Custom(lambda m, x: m.t[x, x % 2], t=(WORDS, 2, WIDTH))),
    "exponent": (vectors, lambda: between(lambda m, x: (2 + x.cos()) ** m.p, p=(WIDTH,))),
    "removes NaNs": (vectors, lambda: between(lambda m, x: Scrub.apply(x))),
    "prototypes": (vectors, lambda: between(lambda m, x: torch.cdist(x, m.p), p=(WIDTH, WIDTH))),
    "largest in the bag": (words, lambda: stack(nn.EmbeddingBag(WORDS, WIDTH, mode="max"))),
    "written in place": (sequences, lambda: between(written_in_place, token=(WIDTH,), inner=square())),
    "loop over samples": (sequences, lambda: between(lambda m, x: torch.stack([m.inner(x[i]) for i in range(len(x))]), inner=square())),
}
# fmt: on


def build(name, batch, device="cpu"):
    draw, model = (FAST | GENERAL)[name]
    return model().to(device), draw(batch).to(device), torch.randint(CLASSES, (batch,)).to(device)
