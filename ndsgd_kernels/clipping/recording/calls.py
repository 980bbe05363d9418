"""Notes each forward call of the model, and what the user declares about the samples."""

import functools
import inspect
import operator
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ndsgd_kernels.clipping import distributed
from ndsgd_kernels.clipping._torch import dispatch, engine, nodes
from ndsgd_kernels.clipping._torch.eager import unfused
from ndsgd_kernels.clipping._torch.required import check_torch
from ndsgd_kernels.clipping.analysis.cache import PlanCache
from ndsgd_kernels.clipping.recording import tape
from ndsgd_kernels.clipping.recording.inputs import PADDING, Input, find_inputs, memory_of, search
from ndsgd_kernels.clipping.recording.marks import marks_of

# Declarations that no backward uses, as in an evaluation loop, must not pile up.
MOST_DECLARATIONS = 256
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


@dataclass(eq=False, slots=True)
class Call:
    """The graph's nodes keep it alive. It holds no tensor of the user's."""

    recorder: int  # by id, or the graph would keep the model alive
    inputs: list[Input]
    listed: int  # the length of the first argument, if that is a list of tensors
    replicas: distributed.Ranks | None
    counted_in: object = None  # the state of the Group that holds its samples


@dataclass(frozen=True, slots=True)
class Declarations:
    inputs: Sequence[Input]
    count: int | None


class Recorder:
    """Wraps the named methods on the model's instance, until `remove()`."""

    def __init__(
        self, model: nn.Module, methods: Sequence[str], batch_dim: int | None, owner: object
    ) -> None:
        check_torch()
        for name in methods:
            if not callable(getattr(model, name, None)) or name in model._modules:
                raise ValueError(f"methods names {name!r}, which is not a method of the model")
        self.batch_dim = batch_dim
        self.owner: object | None = owner  # kept alive by the model, as users may drop it
        self.plans = PlanCache()
        self.has_warned = False  # of a slow rule
        self.record = torch.compiler.disable(self._record)
        self.model = model
        self._declared: deque[tuple[Tensor, Input]] = deque(maxlen=MOST_DECLARATIONS)
        self._declared_count: int | None = None
        # A tape stays open from a declaration until its backward, or until the model is dropped.
        self._close_tape: weakref.finalize | None = None
        # Pickling looks `__getstate__` up on the instance, so copies can leave the wrappers out.
        self._replaced = {name: vars(model).get(name) for name in (*methods, "__getstate__")}
        for name in self._replaced:
            wrapper = _PlainState if name == "__getstate__" else _RecordedMethod
            vars(model)[name] = wrapper(self, getattr(model, name))

    def declare(self, batch: Tensor | int, owners: Tensor | None) -> None:
        if isinstance(batch, int) and batch >= 0 and owners is None:
            self._declared_count = batch
            return
        axis = 0 if owners is not None else self.batch_dim or 0
        if not (isinstance(batch, Tensor) and batch.ndim > axis):
            raise ValueError(f"batch must be a tensor with a batch axis or a count, got {batch!r}")
        count = batch.size(0) if batch.is_nested else None
        if owners is not None:
            owners = _checked_owners(owners, batch)
            count = int(owners.max()) + 1 if owners.numel() else 0
        if self._close_tape is None:
            tape.current().open()
            self._close_tape = weakref.finalize(self, tape.current().close)
        value = tape.current().follow(batch)
        declared = Input(value, "the declared tensor", memory_of(batch), owners, count)
        self._declared.append((batch, declared))

    def take_declarations(self) -> Declarations:
        declarations = Declarations([each for _, each in self._declared], self._declared_count)
        self._declared.clear()
        self._declared_count = None
        if self._close_tape is not None:
            self._close_tape()
            self._close_tape = None
        return declarations

    def remove(self) -> None:
        self.owner = None
        self.take_declarations()
        self.unwrap(vars(self.model))

    def unwrap(self, attributes: dict[str, Any]) -> None:
        for name, replaced in self._replaced.items():
            # A wrapper that someone else has wrapped since stays, and only passes calls on.
            if isinstance(current := attributes.get(name), _Wrapper) and current.recorder is self:
                del attributes[name]
                if replaced is not None:
                    attributes[name] = replaced

    def _record(self, method: Callable[..., Any], names: list[str], args: Any, kwargs: Any) -> Any:
        thread_tape = tape.current()
        if any(call.recorder == id(self) for call in thread_tape.calls):
            return method(*args, **kwargs)
        start = engine.next_node_number()
        thread_tape.open()
        try:
            call = self._begin(thread_tape, _by_name(names, args, kwargs))
            thread_tape.calls.append(call)
            try:
                with unfused():
                    result = method(*args, **kwargs)
                for output in search(result, ""):
                    thread_tape.settle(output.tensor)
                    _mark_returned(output.tensor, call, start)
            finally:
                thread_tape.calls.pop()
        finally:
            thread_tape.close()
        return result

    def _begin(self, thread_tape: tape.Tape, arguments: dict[str, Any]) -> Call:
        with dispatch.as_plain_tensors():
            found = find_inputs(arguments)
            memories = [memory_of(each.tensor) for each in found]
        inputs = [
            Input(thread_tape.follow(each.tensor), each.name, memory, each.owners, each.count)
            for each, memory in zip(found, memories, strict=True)
        ]
        first = next(iter(arguments.values()), None)
        listed = first if isinstance(first, list | tuple) else ()
        is_list = type(first) in (list, tuple) and all(isinstance(each, Tensor) for each in listed)
        return Call(id(self), inputs, len(listed) * is_list, distributed.replicas())


def _by_name(names: list[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments in the order of the method's signature."""
    named = {
        names[place] if place < len(names) else f"args[{place}]": value
        for place, value in enumerate(args)
    }
    if len(named.keys() | kwargs.keys()) < len(named) + len(kwargs):  # as with forward(*args, mask)
        named = {f"args[{place}]": value for place, value in enumerate(args)}
    return named | {name: kwargs[name] for name in names if name in kwargs} | kwargs


def _mark_returned(tensor: Tensor, call: Call, start: int) -> None:
    # An older node is an input that came back, and would refer to itself through the call.
    if (node := tensor.grad_fn) is not None and nodes.number(node) >= start:
        marks = marks_of(node)
        marks.returned.append((call, tensor.output_nr))
        marks.calls.append(call)


def _checked_owners(owners: Any, batch: Tensor) -> Tensor:
    owners = torch.as_tensor(owners).cpu()
    if owners.is_floating_point() or owners.dtype == torch.bool:
        raise TypeError(f"owners must hold integers, got {owners.dtype}")
    if not owners.ndim or owners.shape != batch.shape[: owners.ndim]:
        raise ValueError(
            f"owners must have the shape of the batch's leading axes, {list(batch.shape)} or a "
            f"first part of that, got {list(owners.shape)}"
        )
    if (owners < PADDING).any():
        raise ValueError(f"owners must count from 0, with -1 for padding, got {int(owners.min())}")
    return owners.to(torch.int64, copy=True)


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
        self._names: list[str] = []
        with suppress(ValueError):  # a TorchScript method may have no signature
            parameters = inspect.signature(method).parameters.values()
            self._names = [each.name for each in parameters if each.kind not in _VARIADIC]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.owner is None or not torch.is_grad_enabled():
            return self._method(*args, **kwargs)
        return self.recorder.record(self._method, self._names, args, kwargs)


class _PlainState(_Wrapper):
    def __call__(self) -> Any:
        if isinstance(state := self._method(), dict):
            self.recorder.unwrap(state := dict(state))
        return state
