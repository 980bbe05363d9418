"""Notes each forward call of the model: its batch, and which autograd nodes it made."""

import functools
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ndsgd_kernels.clipping import distributed, unfused

REMEMBERED_CALLS = 256


@dataclass(frozen=True)
class Batch:
    size: int
    axis: int = 0
    rival_size: int | None = None  # of axis 1, while nobody has said that the batch is not there
    tensor: Callable[[], Tensor | None] = lambda: None  # a weak reference to the input

    @staticmethod
    def of(tensor: Tensor, axis: int | None) -> "Batch":
        rival = tensor.shape[1] if axis is None and tensor.ndim > 1 else None
        return Batch(tensor.shape[axis or 0], axis or 0, rival or None, weakref.ref(tensor))


@dataclass(eq=False)
class Call:
    """Holds no tensor and no node, so a forward that gets no backward leaves nothing behind."""

    batch: Batch | None
    thread: int
    nodes: range  # autograd's sequence numbers, which count per thread
    outputs: frozenset[tuple[int, int]]
    ranks: distributed.Ranks | None


class RecordedForward:
    """Takes the place of `model.forward`. A copy or a pickle of it is the plain method."""

    def __init__(self, model: nn.Module, batch_dim: int | None, owner: object) -> None:
        functools.update_wrapper(self, model.forward, updated=())
        self._model, self._inner = model, model.forward
        self._replaces_attribute = "forward" in vars(model)
        self._batch_dim = batch_dim
        self._owner: object | None = owner  # kept alive by the model, as users may drop it
        self._calls: deque[Call] = deque(maxlen=REMEMBERED_CALLS)
        self._uncompiled_record = torch.compiler.disable(self._record)
        model.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._owner is None or not torch.is_grad_enabled():
            return self._inner(*args, **kwargs)
        return self._uncompiled_record(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self._inner,),)

    def remove(self) -> None:
        self._owner = None
        if vars(self._model).get("forward") is self:
            del self._model.forward
            if self._replaces_attribute:
                self._model.forward = self._inner

    def call_of(self, sequence_nr: int) -> Call | None:
        """The outermost call, made by this thread, that created the node with this number."""
        thread = threading.get_ident()
        for call in reversed(self._calls):
            if call.thread == thread and sequence_nr >= call.nodes.start:
                return call if sequence_nr in call.nodes else None
        return None

    def _record(self, *args: Any, **kwargs: Any) -> Any:
        start = torch.autograd._get_sequence_nr()
        with unfused.unfused():
            result = self._inner(*args, **kwargs)
        nodes = range(start, torch.autograd._get_sequence_nr())
        made = (t for t in _tensors(result) if isinstance(t, Tensor) and t.grad_fn is not None)
        outputs = frozenset((t.grad_fn._sequence_nr(), t.output_nr) for t in made)  # type: ignore[union-attr]
        batch = self._batch((args, kwargs))
        ranks = distributed.active_ranks(self._model)
        if nodes:
            self._calls.append(Call(batch, threading.get_ident(), nodes, outputs, ranks))
        return result

    def _batch(self, inputs: object) -> Batch | None:
        for value in _tensors(inputs):
            if isinstance(value, PackedSequence):
                return Batch(int(value.batch_sizes[0]))
            if value.ndim > (self._batch_dim or 0):
                return Batch.of(value, self._batch_dim)
        return None


def _tensors(value: object) -> Iterator[Tensor | PackedSequence]:
    if isinstance(value, Tensor | PackedSequence):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif is_dataclass(value):
        yield from _tensors(getattr(value, "__dict__", None))
