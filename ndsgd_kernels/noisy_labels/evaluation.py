"""Evaluation passes over a user's loader that leave the training run as they found it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ndsgd_kernels.common import ranks
from ndsgd_kernels.common.modules import first_tensor

Forward = Callable[[nn.Module, Any], Any]
IGNORE_INDEX = -100


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; each module's mode and the CPU generator are put back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        # A shuffling loader draws its order from the global generator.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def call_model(model: nn.Module, batch: Any) -> Any:
    """Call the model on a tensor, on a sequence's first item, or with a mapping as keywords."""

    def moved(value: Any) -> Any:
        return value.to(device_of(model)) if isinstance(value, Tensor) else value

    if isinstance(batch, Sequence):
        batch = batch[0]
    if isinstance(batch, Mapping):
        return model(**{name: moved(value) for name, value in batch.items() if name != "index"})
    return model(moved(batch))


def predict_samples(
    model: nn.Module, loader: Iterable[Any], forward: Forward, samples: int
) -> tuple[Tensor, Tensor]:
    """Logits [N, K] by sample index, from all ranks, and which samples the loader reached [N]."""
    total = visits = None
    with evaluating(model):
        for batch in loader:
            logits = first_tensor(forward(model, batch)).float()
            index = check_index(_index_of(batch), logits).to(logits.device)
            if total is None or visits is None:
                total = logits.new_zeros(samples, logits.shape[1])
                visits = logits.new_zeros(samples)
            if index.min() < 0 or index.max() >= samples:
                raise ValueError(f"loader gave a sample index outside the {samples} labels")
            total.index_add_(0, index, logits)
            visits.index_add_(0, index, logits.new_ones(len(index)))
    if total is None or visits is None:
        raise ValueError("loader gave no batches")
    total, visits = ranks.total(total), ranks.total(visits)
    return total / visits.clamp(min=1)[:, None], visits > 0


def check_index(index: Any, logits: Tensor) -> Tensor:
    if logits.ndim != 2:
        raise ValueError(f"logits must be [samples, classes], got {list(logits.shape)}")
    if not _is_integer(index) or index.shape != logits.shape[:1]:
        raise ValueError("index must hold one integer for each sample: its place in the data set")
    return index.long()


def check_labels(labels: Tensor, classes: int | None = None) -> Tensor:
    labels = torch.as_tensor(labels)
    if not _is_integer(labels) or labels.ndim != 1 or len(labels) == 0:
        raise ValueError("labels must be a non-empty vector of integers")
    labels = labels.long()
    if labels.min() < 0 or (classes is not None and labels.max() >= classes):
        raise ValueError(
            f"labels must be class numbers from 0{f' to {classes - 1}' if classes else ''}, "
            f"got {labels.min()} to {labels.max()}"
        )
    return labels


def _is_integer(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and not value.is_floating_point()
        and value.dtype is not torch.bool
    )


def _index_of(batch: Any) -> Any:
    if isinstance(batch, Mapping) and "index" in batch:
        return batch["index"]
    # In a pair the second item could as well be the label, and nothing would show the mix-up.
    if isinstance(batch, Sequence) and len(batch) >= 3:
        return batch[-1]
    raise ValueError(
        "loader must give (x, y, index) or a dict with an 'index': wrap the data set in Indexed"
    )


class Indexed(torch.utils.data.Dataset):
    """A data set whose items also carry their index: last in a tuple, or under "index"."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        item = self.dataset[index]
        return {**item, "index": index} if isinstance(item, Mapping) else (*item, index)
