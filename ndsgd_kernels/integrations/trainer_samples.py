"""What a sample is in a batch of one of the trainers that build on Hugging Face's."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import find_batch_size
from torch import Tensor
from transformers import Trainer

from ndsgd_kernels.clipping.recording.inputs import PADDING, find_inputs

# TRL's, whose batches hold the chosen answers and then the rejected ones.
_PAIRWISE = {"DPOTrainer", "RewardTrainer"}


def declarations(trainer: Trainer, batch: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """The tensors whose samples a call of the model does not show, each with its owners."""
    names = {kind.__name__ for kind in type(trainer).__mro__}
    if names & _PAIRWISE:
        ids, owners = _rows(batch)
        return [(ids, torch.where(owners == PADDING, PADDING, owners % _count(owners, 2)))]
    if any(kind.__module__.startswith("sentence_transformers") for kind in type(trainer).__mro__):
        # Row i of every column is sample i, however the loss joins or splits the columns.
        columns, _ = trainer.collect_features(dict(batch))
        return [_rows(each) for each in columns if isinstance(each, Mapping)]
    return []


def count_samples(trainer: Trainer, batch: Mapping[str, Any]) -> int:
    if declared := declarations(trainer, batch):
        return _count(declared[0][1], 1)
    stated = find_inputs(batch) if isinstance(batch, Mapping) else []
    return next((each.count for each in stated if each.count), None) or find_batch_size(batch)


def _rows(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The batch's main input, and the row or document that each of its parts belongs to."""
    main = {"input_ids": batch["input_ids"]} if "input_ids" in batch else {}
    first = find_inputs({**main, **batch})[0]
    if first.owners is not None:
        return first.tensor, first.owners
    places = torch.arange(len(first.tensor))
    if "offsets" in batch:  # static embeddings keep all texts' ids in one list
        return first.tensor, torch.searchsorted(batch["offsets"].cpu(), places, right=True) - 1
    return first.tensor, places


def _count(owners: Tensor, rows_each: int) -> int:
    return (int(owners.max()) + 1) // rows_each
