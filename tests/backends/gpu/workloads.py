"""Calls of the Triton launchers at the sizes of real models. Between them they use every tile.

The compile check launches them on meta tensors. On a GPU, the tile sweep times them, and the tests
repeat them and compare them with the reference.
"""

import copy
import importlib
from functools import partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import ndsgd_kernels as nk
from ndsgd_kernels.backends import PACKAGES
from ndsgd_kernels.backends.triton import launch
from ndsgd_kernels.backends.triton.tiles import TILES

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
MODULES = {
    "grouped_squared_norms": "outer_squared_norms",
    "grouped_weight_grads": "weighted_weight_grad",
}


class Call:
    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __call__(self, backend="triton"):
        op = MODULES.get(self.function, self.function.removesuffix("_backward"))
        module = importlib.import_module(f"{PACKAGES[backend]}.{op}")
        if not hasattr(module, self.function):  # the op loops over the layers
            with nk.backend(backend):
                return getattr(torch.ops.ndsgd, self.function)(*self.arguments)
        return getattr(module, self.function)(*self.arguments)


def clip(batch, widths, dtype):
    grads = [torch.randn(batch, width, dtype=dtype) for width in widths]
    return Call("clip_accumulate", grads, 1.0, 0.1, torch.arange(2))


def squares(batch, widths):
    return Call("sample_squared_norms", [torch.randn(batch, width) for width in widths])


def sums(batch, widths):
    return Call("weighted_sum", [torch.randn(batch, width) for width in widths], torch.rand(batch))


def noise(widths, dtype):
    tensors, ones = [torch.randn(width, dtype=dtype) for width in widths], [1.0] * len(widths)
    return Call("add_noise", tensors, ones, ones, list(widths), torch.arange(2), torch.tensor(0.5))


def linear(batch, positions, m, n, dtype):
    a, g = (torch.randn(batch, positions, width, dtype=dtype) for width in (m, n))
    return Call("outer_squared_norms", a, g)


def like_layers(function, batch, layers, positions, m, n, dtype):
    a, g = (list(torch.randn(layers, batch, positions, width, dtype=dtype)) for width in (m, n))
    weights = [torch.rand(batch)] if function == "grouped_weight_grads" else []
    return Call(function, a, g, *weights)


def outer(batch, positions, m, n, dtype):
    a, g = (torch.randn(batch, positions, width, dtype=dtype) for width in (m, n))
    return Call("weighted_weight_grad", a, g, torch.rand(batch))


def conv(op, batch, inputs, outputs, size, dtype, kernel=3, stride=1, groups=1, axes=2):
    x = torch.randn(batch, inputs, *[size] * axes, dtype=dtype)
    g = torch.randn(batch, outputs, *[size // stride] * axes, dtype=dtype)
    settings = ([value] * axes for value in (kernel, stride, kernel // 2, 1))
    return Call(f"conv_{op}", x, g, *settings, groups)


def layer_norm(batch, positions, channels, dtype):
    x, g = torch.randn(2, batch, positions, channels, dtype=dtype)
    return Call("affine_sample_grads", x, g, *torch.rand(2, batch, positions, 1))


def group_norm(batch, positions, channels, dtype):
    x, g = torch.randn(2, batch, channels, positions, dtype=dtype).mT
    return Call("affine_sample_grads", x, g, *torch.rand(2, batch, 1, channels))


def embedding(batch, positions, width, dtype):
    ids = torch.randint(5000, (batch, positions))
    g = torch.randn(batch, positions, width, dtype=dtype)
    return Call("embedding_squared_norms", ids, g, -1)


def search(op, rows, width, k, dtype, references=None, sets=1):
    x = torch.randn(sets, rows, width, dtype=dtype)
    reference = references and torch.randn(sets, references, width, dtype=dtype)
    return Call(op, x, reference, k)


def search_backward(op, rows, width, k, dtype):
    x = torch.randn(1, rows, width, dtype=dtype)
    saved = 1 + torch.rand(1, rows, k), torch.randint(rows, (1, rows, k))
    saved = (torch.rand(1, rows), *saved) if op == "lid" else saved
    return Call(f"{op}_backward", torch.rand_like(saved[0]), x, None, *saved, False)


# name: (builder, the batch size or number of queries, its other arguments)
WORKLOADS = {
    "clip-wide": (clip, 32, [4_000_000], F32),
    "clip-narrow-odd": (clip, 128, [1001], BF16),
    "clip-f64": (clip, 32, [600_000], F64),
    "list-squares": (squares, 64, [768] * 40),
    "list-sums": (sums, 64, [768] * 40),
    "noise": (lambda count, dtype: noise([768 * 3072] * count, dtype), 24, F32),
    "linear-rows": (linear, 128, 1, 784, 1024, F32),
    "linear-rows-grouped": (
        partial(like_layers, "grouped_squared_norms"),
        128,
        6,
        1,
        512,
        512,
        BF16,
    ),
    "linear-gram-bf16": (
        partial(like_layers, "grouped_squared_norms"),
        16,
        12,
        197,
        768,
        3072,
        BF16,
    ),
    "linear-gram-f32": (linear, 32, 128, 256, 1024, F32),
    "linear-gram-f64": (linear, 32, 64, 256, 256, F64),
    "linear-gram-odd": (linear, 8, 256, 768, 50257, BF16),
    "linear-product-f16": (linear, 8, 1024, 768, 768, F16),
    "linear-lora": (linear, 8, 2048, 768, 16, BF16),
    "outer-bf16": (partial(like_layers, "grouped_weight_grads"), 16, 12, 197, 768, 3072, BF16),
    "outer-lora": (outer, 8, 2048, 768, 16, BF16),
    "outer-f16": (outer, 64, 197, 768, 3072, F16),
    "outer-f32": (outer, 32, 128, 256, 1024, F32),
    "outer-f64": (outer, 128, 1, 784, 1024, F64),
    "conv-gram": (partial(conv, "squared_norms"), 64, 512, 512, 7, BF16),
    "conv-grads-bf16": (partial(conv, "sample_grads"), 64, 128, 128, 28, BF16),
    "conv-grads-f32": (partial(conv, "sample_grads"), 64, 64, 64, 32, F32),
    "conv-pointwise": (partial(conv, "sample_grads", kernel=1), 64, 64, 256, 56, BF16),
    "conv-196": (partial(conv, "sample_grads"), 64, 196, 196, 8, F32),
    "conv-odd": (partial(conv, "sample_grads"), 64, 75, 75, 15, F32),
    "conv-stem": (partial(conv, "sample_grads", kernel=7, stride=2), 64, 3, 64, 224, BF16),
    "conv-depthwise": (partial(conv, "sample_grads", groups=192), 64, 192, 192, 28, BF16),
    "conv-3d": (partial(conv, "squared_norms", axes=3), 8, 32, 32, 16, F32),
    "layer-norm": (layer_norm, 64, 197, 768, BF16),
    "group-norm": (group_norm, 64, 3136, 64, F32),
    "embedding-bf16": (embedding, 8, 1024, 768, BF16),
    "embedding-f32": (embedding, 8, 1024, 768, F32),
    "lid": (partial(search, "lid"), 20_000, 64, 20, F32),
    "lid-batched": (partial(search, "lid", sets=10), 128, 256, 20, BF16),
    "knn-wide": (partial(search, "knn"), 10_000, 768, 100, F32),
    "knn-few-queries": (partial(search, "knn", references=1_000_000), 8, 3, 512, F64),
    "lid-backward": (partial(search_backward, "lid"), 20_000, 64, 20, F32),
    "knn-backward": (partial(search_backward, "knn"), 10_000, 768, 100, BF16),
}


def prepare(name, device, batch=None):
    """The named call, ready to run on `device`."""
    build, usual_batch, *arguments = WORKLOADS[name]
    return prepare_call(build, device, batch or usual_batch, *arguments)


def prepare_call(build, device, *arguments):
    with torch.device(device):
        return build(*arguments)


def results(call, backend="triton"):
    """The tensors that `call` returns, or copies of those that it writes."""
    if call.function != "add_noise":
        return tree_leaves(call(backend))
    call = copy.deepcopy(call)
    call(backend)
    return call.arguments[0]


def tiles_used(call):
    """Run `call` and return the names of the tiles that it launches with."""
    used, start = set(), launch.start

    def noting(kernel, programs, index, args, constants):
        used.add(constants.pop("tile_name"))
        start(kernel, programs, index, args, constants)

    named = {name: tile | {"tile_name": name} for name, tile in TILES.items()}
    with mock.patch.dict(TILES, named), mock.patch.object(launch, "start", noting):
        call()
    return used
