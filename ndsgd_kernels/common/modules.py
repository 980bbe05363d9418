"""Finds the user's own modules inside wrappers, and the tensor that a module returned."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def wrappers(model: nn.Module) -> list[nn.Module]:
    """`model` and what it wraps, through DistributedDataParallel and `torch.compile`."""
    if isinstance(model, DistributedDataParallel):
        return [model, *wrappers(model.module)]
    compiled = dict(model.named_children()).get("_orig_mod")
    return [model] if compiled is None else [model, *wrappers(compiled)]


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module inside DistributedDataParallel and `torch.compile`."""
    return wrappers(model)[-1]


def find_layer(model: nn.Module, layer: nn.Module | str) -> nn.Module:
    """The module of that name, with or without the wrappers' prefixes."""
    if not isinstance(layer, str):
        if not any(module is layer for module in model.modules()):
            raise ValueError("layer must be one of the model's modules, or the name of one")
        return layer
    for each in wrappers(model):
        if (found := dict(each.named_modules(remove_duplicate=False)).get(layer)) is not None:
            return found
    raise ValueError(f"layer {layer!r} names none of the model's modules")


def first_tensor(output: Any) -> Tensor:
    """The tensor that a module returned, alone or at the head of a tuple or mapping."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(f"expected a module's output to hold a tensor, got {type(output).__name__}")
    return output
