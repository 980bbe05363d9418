"""Squared (ghost) norms of linear layers' weight gradients, [B] in the device's widest dtype.

`outer_squared_norms(a, g)` is ‖Σ_t a_bt g_btᵀ‖² for a [B, T, m] and g [B, T, n].
`grouped_squared_norms(inputs, grads)` is its sum over several layers, which share only B and the
device. On a GPU, layers of one shape and dtype share their launches.
"""

import functools

import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.results import empty_squared_norms
from ndsgd_kernels.ops.checks import check_pair
from ndsgd_kernels.ops.library import check_same_device, define_direct


def check_factors(a: Tensor, g: Tensor) -> int:
    """Returns the number of samples."""
    check_pair("a", a, g)
    of_a, of_g = a.shape, g.shape
    if not (len(of_a) == len(of_g) == 3 and of_a[0] == of_g[0] and of_a[1] == of_g[1]):
        shapes = f"{list(of_a)} and {list(of_g)}"
        raise ValueError(f"a and g must be [B, T, m] and [B, T, n], got {shapes}")
    return of_a[0]


def check_layers(inputs: list[Tensor], grads: list[Tensor]) -> None:
    if not inputs or len(inputs) != len(grads):
        sizes = f"{len(inputs)} and {len(grads)}"
        raise ValueError(f"inputs and grads must hold one tensor for each layer, got {sizes}")
    first = inputs[0]
    batch = check_factors(first, grads[0])
    for a, g in zip(inputs, grads, strict=True):
        check_same_device("one of inputs", a, "the first", first)
        if (samples := check_factors(a, g)) != batch:
            sizes = f"{batch} and {samples}"
            raise ValueError(f"inputs must agree on the number of samples, got {sizes}")


def _run(a: Tensor, g: Tensor) -> Tensor:
    check_factors(a, g)
    return backends.kernels("outer_squared_norms", a.device).outer_squared_norms(a, g)


def _fake(a: Tensor, g: Tensor) -> Tensor:
    check_factors(a, g)
    return empty_squared_norms(a)


def _run_grouped(inputs: list[Tensor], grads: list[Tensor]) -> Tensor:
    check_layers(inputs, grads)
    kernels = backends.kernels("outer_squared_norms", inputs[0].device)
    if hasattr(kernels, "grouped_squared_norms"):
        return kernels.grouped_squared_norms(inputs, grads)
    return functools.reduce(torch.Tensor.add_, map(kernels.outer_squared_norms, inputs, grads))


def _fake_grouped(inputs: list[Tensor], grads: list[Tensor]) -> Tensor:
    check_layers(inputs, grads)
    return empty_squared_norms(inputs[0])


outer_squared_norms = define_direct(
    "outer_squared_norms(Tensor a, Tensor g) -> Tensor", _run, _fake
)
grouped_squared_norms = define_direct(
    "grouped_squared_norms(Tensor[] inputs, Tensor[] grads) -> Tensor", _run_grouped, _fake_grouped
)
