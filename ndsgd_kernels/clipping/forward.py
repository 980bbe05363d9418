"""Notes each forward call of the model: its batch, and which autograd nodes it made."""

import functools
import inspect
import operator
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ndsgd_kernels.clipping import distributed
from ndsgd_kernels.clipping.batch import Batch, infer_batch, tensors_in
from ndsgd_kernels.clipping.unfused import unfused

REMEMBERED_CALLS = 256


@dataclass(eq=False)
class Call:
    """Holds no tensor and no node, so a forward that gets no backward leaves nothing behind."""

    batch: Batch | None
    thread: int
    nodes: range  # autograd's sequence numbers, which count per thread
    outputs: frozenset[tuple[int, int]]  # sequence number and output of each returned tensor
    replicas: distributed.Ranks | None
    counted_in: object = None  # the tally of the Group that holds its samples


class Recorder:
    """Wraps the named methods on the model's instance, until `remove()`."""

    def __init__(
        self, model: nn.Module, methods: Sequence[str], batch_dim: int | None, owner: object
    ) -> None:
        for name in methods:
            if not callable(getattr(model, name, None)) or name in model._modules:
                raise ValueError(f"methods names {name!r}, which is not a method of the model")
        self.batch_dim = batch_dim
        self.declared: Batch | None = None
        self.owner: object | None = owner  # kept alive by the model, as users may drop it
        self.record = torch.compiler.disable(self._record)
        self._model = model
        self._threads: set[int] = set()
        self._calls: deque[Call] = deque(maxlen=REMEMBERED_CALLS)
        # Pickling looks `__getstate__` up on the instance, so copies can leave the wrappers out.
        self._replaced = {name: vars(model).get(name) for name in (*methods, "__getstate__")}
        for name in self._replaced:
            wrapper = _PlainState if name == "__getstate__" else _RecordedMethod
            vars(model)[name] = wrapper(self, getattr(model, name))

    def declare(self, batch: torch.Tensor | int, owners: torch.Tensor | None) -> None:
        axis = self.batch_dim or 0
        if isinstance(batch, torch.Tensor) and batch.ndim > axis:
            self.declared = Batch.of([batch], axis)
        elif isinstance(batch, int) and batch >= 0:
            self.declared = Batch(batch, axis)
        else:
            raise ValueError(f"batch must be a tensor with a batch axis or a count, got {batch!r}")

    def remove(self) -> None:
        self.owner = None
        self.unwrap(vars(self._model))

    def unwrap(self, attributes: dict[str, Any]) -> None:
        for name, replaced in self._replaced.items():
            # A wrapper that someone else has wrapped since stays, and only passes calls on.
            if isinstance(current := attributes.get(name), _Wrapper) and current.recorder is self:
                del attributes[name]
                if replaced is not None:
                    attributes[name] = replaced

    def call_of(self, sequence_nr: int) -> Call | None:
        """The outermost call that made this node: one of this thread's, if it has made any."""
        thread = threading.get_ident()
        if self._calls and thread not in self._threads:
            thread = self._calls[-1].thread
        for call in reversed(self._calls):
            if call.thread == thread and sequence_nr >= call.nodes.start:
                return call if sequence_nr in call.nodes else None
        return None

    def _record(self, method: Callable[..., Any], args: Any, kwargs: Any, inputs: list[Any]) -> Any:
        start, thread = torch.autograd._get_sequence_nr(), threading.get_ident()
        with unfused():
            result = method(*args, **kwargs)
        nodes = range(start, torch.autograd._get_sequence_nr())
        made: list[Any] = [each for each in tensors_in(result) if getattr(each, "grad_fn", None)]
        outputs = frozenset((each.grad_fn._sequence_nr(), each.output_nr) for each in made)
        calls = self._calls
        while calls and calls[-1].thread == thread and calls[-1].nodes.start in nodes:
            outputs |= calls.pop().outputs
        if nodes:
            batch = infer_batch(inputs, made, self.batch_dim)
            calls.append(Call(batch, thread, nodes, outputs, distributed.replicas()))
            self._threads.add(thread)
        return result


class _Wrapper:
    """Takes the place of a method. A copy or a pickle of it is the plain method."""

    def __init__(self, recorder: Recorder, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())  # type: ignore[arg-type]
        self.recorder, self._method = recorder, method

    def __getattr__(self, name: str) -> Any:
        if name == "__code__":  # torch.export reads it
            return getattr(self._method, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self._method,),)


class _RecordedMethod(_Wrapper):
    def __init__(self, recorder: Recorder, method: Callable[..., Any]) -> None:
        super().__init__(recorder, method)
        self._keywords: list[str] = []
        with suppress(ValueError):  # a TorchScript method may have no signature
            self._keywords = list(inspect.signature(method).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.owner is None or not torch.is_grad_enabled():
            return self._method(*args, **kwargs)
        inputs = [*args, *(kwargs[name] for name in self._keywords if name in kwargs), kwargs]
        return self.recorder.record(self._method, args, kwargs, inputs)


class _PlainState(_Wrapper):
    def __call__(self) -> Any:
        if isinstance(state := self._method(), dict):
            self.recorder.unwrap(state := dict(state))
        return state
