"""Reads the features that a classifier's linear layers receive, without being told where."""

import functools
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ndsgd_kernels.common.modules import first_tensor, unwrapped
from ndsgd_kernels.noisy_labels.evaluation import Forward, eager, predict_samples
from ndsgd_kernels.noisy_labels.places import Places

# Wider features are projected at random to this many columns, which keeps their distances.
MOST_COLUMNS = 1024


class View(NamedTuple):
    logits: Tensor  # [I, K]
    features: Tensor  # [I, D]
    seen: Tensor  # [I]: whether the loader reached the label


def view_samples(
    model: nn.Module, loader: Iterable[Any], forward: Forward, places: Places, *, untrained: bool
) -> View:
    """The logits, and the input of the last linear layer that has a row for each label.

    An `untrained` model that starts with a linear layer only blurs its input, so that input is
    taken instead. Without any linear layer, the logits stand in for the features.
    """
    arguments: list[Any] = []
    inputs: list[Tensor] = []
    classes = 0

    @functools.cache
    def projection(width: int, device: torch.device) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randn(width, MOST_COLUMNS, generator=generator).to(device, torch.float32)

    def logits_and_features(model: nn.Module, batch: Any) -> Tensor:
        nonlocal classes
        arguments.clear()
        inputs.clear()
        logits = first_tensor(forward(model, batch)).float()
        classes = logits.shape[-1]
        rows = [each for each in inputs if each.shape[:-1] == logits.shape[:-1]] or [logits]
        sizes = [each.numel() if torch.is_tensor(each) else 0 for each in arguments]
        starts_linear = bool(inputs) and rows[0] is inputs[0] and sizes == [rows[0].numel()]
        features = rows[0 if untrained and starts_linear else -1].float()
        if (width := features.shape[-1]) > MOST_COLUMNS:
            features = features @ projection(width, features.device)
        return torch.cat([logits, features], -1)

    def note_arguments(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments.extend((*args, *kwargs.values()))

    def note_input(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        # Of the layers in between, only the latest of each shape is kept alive.
        if args:
            inputs[1:] = [each for each in inputs[1:] if each.shape[:-1] != args[0].shape[:-1]]
            inputs.append(args[0])

    with ExitStack() as hooks, eager():
        root = unwrapped(model)
        hooks.enter_context(root.register_forward_pre_hook(note_arguments, with_kwargs=True))
        for module in root.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(note_input))
        both, seen = predict_samples(model, loader, logits_and_features, places)
    return View(both[:, :classes], both[:, classes:], seen)
