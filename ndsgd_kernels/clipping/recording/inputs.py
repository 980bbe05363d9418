"""Finds the tensors of a forward call, and the samples that ragged inputs state for themselves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ndsgd_kernels.clipping.recording.marks import Value

PADDING = -1


class Memory(NamedTuple):
    """Equal for two tensors that are the same."""

    address: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dtype: torch.dtype | None = None


@dataclass(frozen=True, slots=True)
class Input:
    """A tensor that the model was called with, or that the user declared."""

    value: Value
    name: str
    memory: Memory
    owners: Tensor | None = None  # on the CPU, over the leading axes
    count: int | None = None  # of the samples that `owners` refers to


@dataclass(frozen=True, slots=True)
class Found:
    tensor: Tensor
    name: str
    owners: Tensor | None = None
    count: int | None = None


def memory_of(tensor: Tensor) -> Memory:
    try:
        return Memory(tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype)
    except RuntimeError:  # it is sparse, or wraps other tensors
        return Memory(id(tensor))


def find_inputs(arguments: Mapping[str, Any]) -> list[Found]:
    """The tensors among the arguments, in order."""
    found = [each for name, value in arguments.items() for each in search(value, name)]
    named = {each.name.rpartition(".")[2]: each.tensor for each in found}
    if any(each.count is not None for each in found):
        return found
    # Whatever has the rows, or tokens, of an input that states its samples belongs to them too.
    stated = (_graph_owners(named), _document_owners(named))
    if (owners := next((each for each in stated if each is not None), None)) is not None:
        count = int(owners.max()) + 1
        for place, each in enumerate(found):
            if "edge" not in each.name and each.tensor.shape[: owners.ndim] == owners.shape:
                found[place] = Found(each.tensor, each.name, owners, count)
    return found


def search(value: Any, name: str) -> Iterator[Found]:
    if isinstance(value, Tensor):
        yield Found(value, name, None, value.size(0) if value.is_nested else None)
    elif isinstance(value, PackedSequence):
        owners = packed_sequences(value.batch_sizes)
        if value.sorted_indices is not None:
            owners = value.sorted_indices.cpu()[owners]
        yield Found(value.data, name, owners, int(value.batch_sizes[0]))
    elif hasattr(value, "num_graphs") and hasattr(value, "_slice_dict"):
        yield from _graph_attributes(value, value._slice_dict, name, value.num_graphs)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from search(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from search(item, f"{name}[{index}]")
    elif is_dataclass(value):
        yield from search(getattr(value, "__dict__", None), name)
    elif hasattr(value, "node_stores"):  # one graph, whose nodes are the samples
        yield from search(value.to_dict(), name)


def packed_sequences(batch_sizes: Tensor) -> Tensor:
    """The sequence of each row of a PackedSequence, counting from the longest."""
    return (torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]).nonzero()[:, 1]


def counts_above(sizes: Tensor) -> Tensor:
    """A PackedSequence's lengths from its batch sizes, or back: [3, 1] and [2, 1, 1]."""
    return (sizes > torch.arange(int(sizes.max()))[:, None]).sum(1)


def _graph_attributes(store: Any, slices: Any, name: str, graphs: int) -> Iterator[Found]:
    """A PyTorch Geometric `Batch` keeps where each graph starts in each attribute."""
    for key, starts in slices.items():
        value = store[key] if key in store or isinstance(starts, Mapping) else None
        if isinstance(starts, Mapping):
            yield from _graph_attributes(value, starts, f"{name}.{key}", graphs)
        elif isinstance(value, Tensor) and "index" not in key and value.shape[:1] == (starts[-1],):
            owners = torch.repeat_interleave(starts.cpu().diff())
            yield Found(value, f"{name}.{key}", owners, graphs)


def _graph_owners(named: dict[str, Tensor]) -> Tensor | None:
    """PyTorch Geometric's `forward(x, edge_index, batch)`, where `batch` has each node's graph."""
    batch, first = named.get("batch"), next(iter(named.values()), None)
    if batch is None or first is None or batch is first or batch.dtype != torch.int64:
        return None
    return batch.cpu() if batch.numel() and batch.shape == first.shape[:1] else None


def _document_owners(named: dict[str, Tensor]) -> Tensor | None:
    """Hugging Face's packed rows: no attention mask, and positions that start again."""
    positions = named.get("position_ids")
    if positions is None or "attention_mask" in named or positions.ndim != 2:
        return None
    if not positions.numel() or positions.is_meta:
        return None
    positions = positions.cpu()
    starts = positions == positions[0, 0]
    is_packed = starts[:, 0].all() and ((positions.diff() == 1) | starts[:, 1:]).all()
    if not is_packed or not starts[:, 1:].any():
        return None
    owners = starts.flatten().cumsum(0).view_as(positions) - 1
    if (labels := named.get("labels")) is not None and labels.shape == positions.shape:
        # A collator fills a row up with one more document, which has no label.
        is_last = owners == owners[:, -1:]
        is_filler = is_last & ~(is_last & (labels.cpu() >= 0)).any(1, keepdim=True)
        is_filler &= owners != owners[:, :1]
        owners = (starts & ~is_filler).flatten().cumsum(0).view_as(positions) - 1
        owners[is_filler] = PADDING
    return owners
