"""Notes each forward call of the model: its batch, and which autograd nodes it made."""

import functools
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ndsgd_kernels.clipping import distributed
from ndsgd_kernels.clipping.unfused import unfused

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
    outputs: frozenset[tuple[int, int]]  # sequence number and output of each returned tensor
    replicas: distributed.Ranks | None


class Recorder:
    """Wraps the named methods on the model's instance, until `remove()`."""

    def __init__(
        self, model: nn.Module, methods: Sequence[str], batch_dim: int | None, owner: object
    ) -> None:
        for name in methods:
            if not callable(getattr(model, name, None)) or name in model._modules:
                raise ValueError(f"methods names {name!r}, which is not a method of the model")
        self.batch_dim = batch_dim
        self.owner: object | None = owner  # kept alive by the model, as users may drop it
        self.record = torch.compiler.disable(self._record)
        self._model = model
        self._calls: deque[Call] = deque(maxlen=REMEMBERED_CALLS)
        self._replaced = {name: vars(model).get(name) for name in methods}
        for name in self._replaced:
            setattr(model, name, _Method(self, getattr(model, name)))

    def remove(self) -> None:
        self.owner = None
        attributes = vars(self._model)
        for name, replaced in self._replaced.items():
            # A wrapper that someone else has wrapped since stays, and only passes calls on.
            if isinstance(current := attributes.get(name), _Method) and current.recorder is self:
                del attributes[name]
                if replaced is not None:
                    attributes[name] = replaced

    def call_of(self, sequence_nr: int) -> Call | None:
        """The outermost call, made by this thread, that created the node with this number."""
        thread = threading.get_ident()
        for call in reversed(self._calls):
            if call.thread == thread and sequence_nr >= call.nodes.start:
                return call if sequence_nr in call.nodes else None
        return None

    def _record(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        start, thread = torch.autograd._get_sequence_nr(), threading.get_ident()
        with unfused():
            result = method(*args, **kwargs)
        nodes = range(start, torch.autograd._get_sequence_nr())
        made: Iterator[Any] = (t for t in _tensors(result) if getattr(t, "grad_fn", None))
        outputs = frozenset((t.grad_fn._sequence_nr(), t.output_nr) for t in made)
        while (
            self._calls and self._calls[-1].thread == thread and self._calls[-1].nodes[0] in nodes
        ):
            outputs |= self._calls.pop().outputs
        if nodes:
            batch = self._batch((args, kwargs))
            self._calls.append(Call(batch, thread, nodes, outputs, distributed.replicas()))
        return result

    def _batch(self, inputs: object) -> Batch | None:
        for value in _tensors(inputs):
            if isinstance(value, PackedSequence):
                return Batch(int(value.batch_sizes[0]))
            if value.ndim > (self.batch_dim or 0):
                return Batch.of(value, self.batch_dim)
        return None


class _Method:
    """Takes the place of a method. A copy or a pickle of it is the plain method."""

    def __init__(self, recorder: Recorder, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())
        self.recorder, self._method = recorder, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.owner is None or not torch.is_grad_enabled():
            return self._method(*args, **kwargs)
        return self.recorder.record(self._method, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self._method,),)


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
