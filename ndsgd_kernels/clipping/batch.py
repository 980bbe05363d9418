"""The batch of a forward call, from its arguments and results."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


@dataclass(frozen=True)
class Batch:
    size: int
    axis: int = 0
    is_assumed: bool = False  # nobody has said which axis holds the samples
    inputs: tuple[weakref.ref[Tensor], ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()  # of the inputs; they outlive the references

    @staticmethod
    def of(tensors: list[Tensor], axis: int | None) -> "Batch":
        shapes = tuple(tuple(each.shape) for each in tensors)
        references = tuple(map(weakref.ref, tensors))
        return Batch(shapes[0][axis or 0], axis or 0, axis is None, references, shapes)


def infer_batch(arguments: list[object], results: list[Tensor], axis: int | None) -> Batch | None:
    """The first tensor's, unless the results show that it is one sample or a flat list of ids."""
    index = axis or 0
    found = list(tensors_in(arguments))
    if found and isinstance(found[0], PackedSequence):
        return Batch(int(found[0].batch_sizes[0]))
    tensors = [each for each in found if isinstance(each, Tensor) and each.ndim > index]
    if not tensors:
        return None
    sizes = {each.shape[index] for each in results if each.ndim > index}
    first = tensors[0]
    if sizes and first.shape[index] not in sizes:
        listed = arguments[0] if isinstance(arguments[0], list | tuple) else ()
        # The results of (inputs, labels) may have two rows by chance, but not a row for each.
        if len(listed) in sizes and all(getattr(each, "ndim", 0) == first.ndim for each in listed):
            return Batch(len(listed))
        if first.ndim == 1 and len(first) > max(sizes):  # EmbeddingBag's ids, then their offsets
            tensors = [each for each in tensors if len(each) in sizes] or tensors
    return Batch.of(tensors, axis)


def tensors_in(value: object) -> Iterator[Tensor | PackedSequence]:
    if isinstance(value, Tensor | PackedSequence):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif is_dataclass(value):
        yield from tensors_in(getattr(value, "__dict__", None))
