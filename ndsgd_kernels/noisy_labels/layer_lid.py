"""The mean LID of a layer's output over a few batches, as D2L measures it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ndsgd_kernels.common import ranks
from ndsgd_kernels.common.modules import find_layer, first_tensor
from ndsgd_kernels.noisy_labels.evaluation import Forward, call_model, eager, evaluating
from ndsgd_kernels.ops.lid import lid


def layer_lid(
    model: nn.Module,
    layer: nn.Module | str,
    loader: Iterable[Any],
    *,
    k: int = 20,
    batches: int = 10,
    batch_size: int = 128,
    forward: Forward = call_model,
) -> float:
    """The mean Hill estimate of `layer`'s flattened output in eval mode, over all ranks.

    The loader's first samples are regrouped into `batches` sets of `batch_size`, whatever its own
    batch size, and neighbours are sought within each set. Rows without an estimate are skipped;
    with none left the result is NaN.
    """
    rows = _features(model, find_layer(model, layer), loader, forward, batches * batch_size)
    size = min(batch_size, len(rows))
    sets = rows[: len(rows) // size * size].unflatten(0, (-1, size))
    estimates = lid(sets, min(k, size - 1), batched=True)
    known = estimates[estimates.isfinite()]
    total, count = ranks.total(torch.stack([known.sum(), known.new_tensor(len(known))]))
    return (total / count).item()


def _features(
    model: nn.Module, layer: nn.Module, loader: Iterable[Any], forward: Forward, wanted: int
) -> Tensor:
    outputs: list[Tensor] = []
    chunks: list[Tensor] = []
    count = 0
    # The copy is safe from an in-place activation further on.
    hook = layer.register_forward_hook(lambda _, __, out: outputs.append(first_tensor(out).clone()))
    try:
        with evaluating(model), eager():
            for batch in loader:
                forward(model, batch)
                if not outputs:
                    raise ValueError("layer was not called in the model's forward pass")
                chunks.append(outputs[-1].reshape(len(outputs[-1]), -1))
                outputs.clear()
                count += len(chunks[-1])
                if count >= wanted:
                    break
    finally:
        hook.remove()
    if count < 3:
        raise ValueError(f"loader must give at least 3 samples to measure LID, got {count}")
    if len({chunk.shape[1] for chunk in chunks}) > 1:
        raise ValueError(
            "layer's output changes size between batches: choose a layer after the pooling, "
            "or pad every batch to one length"
        )
    return torch.cat(chunks)[:wanted]
