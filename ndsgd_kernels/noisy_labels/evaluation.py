"""Evaluation passes over a user's loader that leave the training run as they found it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ndsgd_kernels.common import ranks
from ndsgd_kernels.common.modules import first_tensor
from ndsgd_kernels.noisy_labels.places import Places

Forward = Callable[[nn.Module, Any], Any]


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


def eager() -> AbstractContextManager[Any]:
    """Compiled code misses a hook added later. Dynamo is slow to import, and absent if unused."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext()
    )


def predict_samples(
    model: nn.Module, loader: Iterable[Any], forward: Forward, places: Places
) -> tuple[Tensor, Tensor]:
    """Logits [I, K] for the I `places`, from all ranks, and which of them the loader reached."""
    total = visits = None
    with evaluating(model):
        for batch in loader:
            logits = first_tensor(forward(model, batch))
            numbers = places.of(logits, _index_of(batch))
            if total is None or visits is None:
                total = logits.new_zeros(places.count, logits.shape[-1], dtype=torch.float32)
                visits = total.new_zeros(places.count)
            rows = (numbers >= 0).nonzero()[:, 0]
            total.index_add_(0, numbers[rows], logits.flatten(0, -2).index_select(0, rows).float())
            visits.index_add_(0, numbers[rows], visits.new_ones(len(rows)))
    if total is None or visits is None:
        raise ValueError("loader gave no batches")
    total, visits = ranks.total(total), ranks.total(visits)
    return total.div_(visits.clamp(min=1)[:, None]), visits > 0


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
