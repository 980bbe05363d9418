"""Records the ops on a model's inputs that autograd does not: scaling, transposing, frozen layers.

While a tape is open, the inputs, and whatever is computed from them without a gradient, belong to
a subclass that reports each call. A result that has a gradient is plain again, and its node is
marked with the taped op. So the tape costs nothing once the data has met a parameter.
"""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch import dispatch
from ndsgd_kernels.clipping._torch.stand_ins import Function
from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.recording import templates
from ndsgd_kernels.clipping.recording.marks import Value, marks_of
from ndsgd_kernels.clipping.recording.taped_op import NOTHING, TapedOp, kind_for, shape_of

if TYPE_CHECKING:
    from ndsgd_kernels.clipping.recording.calls import Call

_VIEWING_PROPERTIES = frozenset(("T", "mT", "H", "mH", "data", "real", "imag"))
_QUERIES = frozenset(
    ("size", "dim", "numel", "stride", "__len__", "is_contiguous", "is_floating_point", "data_ptr")
)
# These would show or copy the subclass.
_COPIES = frozenset(("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"))
_INDEX_ARGUMENTS = frozenset(("index", "indices", "mask", "offsets", "rois", "lengths", "target"))
_OVERWRITES = frozenset(("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"))


class _Followed:
    """Mixed into the class of a tensor on a tape."""

    plain_type: type

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            is_query = getattr(func.__self__, "__name__", "") not in _VIEWING_PROPERTIES
        else:
            is_query = name in _QUERIES
        ours = _followed_type(Tensor)
        is_alone = name not in _COPIES and all(each is ours or each is Tensor for each in types)
        with dispatch.as_plain_tensors() if is_alone else _with_plain_types([args, kwargs]):
            if is_query or name in _COPIES or not current().is_recording:
                return func(*args, **kwargs)
            return (current().run if is_alone else current().watch)(func, args, kwargs)


@functools.cache
def _followed_type(plain_type: type) -> type:
    return type(plain_type.__name__, (_Followed, plain_type), {"plain_type": plain_type})


@contextmanager
def _with_plain_types(arguments: object) -> Iterator[None]:
    """Lets the tensors' own subclasses see the call."""
    followed = [each for each in tensors_in(arguments) if isinstance(each, _Followed)]
    for tensor in followed:
        _release(tensor)
    try:
        yield
    finally:
        for tensor in followed:
            _hold(tensor)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class Tape:
    """One to a thread. It is open while a forward call runs, or a declaration waits."""

    def __init__(self) -> None:
        self.calls: list[Call] = []  # that are running, outermost first
        self._users = 0
        self._is_running = self._is_detaching = False
        self._clock = 0  # counts writes in place, so that a view knows when it is out of date
        # By the tensor's id: the tensor, its value, and the clock's time when that was set.
        self._values: dict[int, tuple[weakref.ref[Tensor], Value, int]] = {}
        self._templates: dict[Any, tuple[templates.Template, bool]] = {}  # and whether it writes
        # Of the function that is being watched:
        self._fresh: list[Tensor] = []  # its results
        self._made: list[TapedOp] = []
        self._scalars: list[Value] = []  # that it has read as numbers
        self._is_repeatable = True  # from a template

    @property
    def is_recording(self) -> bool:
        # What runs under no_grad between a declaration and its forward is some other model.
        is_wanted = bool(self.calls) or (self._users > 0 and torch.is_grad_enabled())
        return is_wanted and not self._is_running and not torch.compiler.is_compiling()

    def open(self) -> None:
        self._users += 1

    def close(self) -> None:
        self._users -= 1
        if not self._users:
            values, self._values, self._made = self._values, {}, []
            for reference, _, _ in values.values():
                if (tensor := reference()) is not None:
                    _release(tensor)

    def follow(self, tensor: Tensor) -> Value:
        """Record what is done with this input from now on."""
        with dispatch.as_plain_tensors():
            if (value := self._value_of(tensor))[0] is None:
                value = TapedOp(kinds.INPUT, (shape_of(tensor),)), 0
                self._set(tensor, value)
                _hold(tensor)
        return value

    def settle(self, tensor: Tensor) -> None:
        """A custom Function gives a result its node after the tape has seen that result."""
        if isinstance(tensor, _Followed):
            with dispatch.as_plain_tensors():
                self._value_of(tensor)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Call a function on plain or followed tensors, from its template if it has one."""
        tensors: list[Tensor] = []
        try:
            arguments = templates.key_of((args, kwargs), tensors)
        except templates.Unusual:
            return self.watch(func, args, kwargs)
        given = list(map(self._value_of, tensors))
        key = func, arguments, tuple([type(source) for source, _ in given])
        # A write to a view changes its base too, which a template knows nothing of.
        if (known := self._templates.get(key)) is None or (known[1] and _is_view(tensors[0])):
            return self._learn(key, given, tensors[:1], func, args, kwargs)
        result = func(*args, **kwargs)
        self._clock += known[1]
        for tensor, value in zip(tensors_in(result), known[0].apply(given), strict=True):
            if type(value[0]) is TapedOp and tensor.grad_fn is None:
                self._set(tensor, value)
                _hold(tensor)
        return result

    def _learn(self, key: Any, given: list[Value], first: list[Tensor], *call: Any) -> Any:
        clock, result = self._clock, self.watch(*call)
        made, self._made, writes = self._made, [], clock != self._clock
        if self._is_repeatable and (not writes or any(result is each for each in first)):
            results = list(map(self._value_of, tensors_in(result)))
            if template := templates.Template.of(given, made, results):
                if len(self._templates) >= templates.MOST_TEMPLATES:
                    self._templates.clear()
                self._templates[key] = template, writes
        return result

    def watch(self, func: Any, args: Any, kwargs: Any, is_detaching: bool = False) -> Any:
        """Call a function, and record each op that it comes to."""
        self._is_running, self._is_detaching = True, is_detaching
        self._made, self._is_repeatable = [], True
        try:
            with dispatch.watching(self._record):
                return func(*args, **kwargs)
        finally:
            self._is_running = False
            fresh, self._fresh, self._scalars = self._fresh, [], []
            with dispatch.as_plain_tensors():
                for tensor in fresh:
                    if type(self._value_of(tensor)[0]) is TapedOp:
                        _hold(tensor)

    def _value_of(self, tensor: Tensor) -> Value:
        """The taped op or the autograd node that made the tensor."""
        entry = self._entry(tensor)
        if (node := tensor.grad_fn) is not None:
            if entry is not None:
                marks = marks_of(node)
                marks.taped[tensor.output_nr] = entry[1]
                marks.calls += self.calls
                del self._values[id(tensor)]
                _release(tensor)
            return node, tensor.output_nr
        if (entry is None or self._clock) and (base := dispatch.base_of(tensor)) is not None:
            whole = self._entry(base)
            if whole is not None and (entry is None or entry[2] < whole[2]):
                return _region(kinds.READ_REGION, tensor, base, (whole[1],)), 0
        return NOTHING if entry is None else entry[1]

    def _entry(self, tensor: Tensor) -> tuple[weakref.ref[Tensor], Value, int] | None:
        entry = self._values.get(id(tensor))
        return entry if entry is not None and entry[0]() is tensor else None

    def _set(self, tensor: Tensor, value: Value) -> None:
        self._values[id(tensor)] = weakref.ref(tensor), value, self._clock

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = dispatch.schema_of(op)
        self._is_repeatable &= schema is not None
        if schema is None or schema.name.endswith("_like") or schema.name.startswith("new_"):
            return op(*args, **kwargs)
        kind = kind_for(schema)
        if schema.is_composite and kind not in kinds.KNOWN:  # only inference_mode shows these whole
            with dispatch.watching(self._record):
                return op.decompose(*args, **kwargs)
        with dispatch.as_plain_tensors():
            named = dict(zip(schema.arguments, args, strict=False)) | kwargs
            indices = [name for name in named if name in _INDEX_ARGUMENTS]
            others = [name for name in named if name not in _INDEX_ARGUMENTS and name != "out"]
            operands = list(tensors_in([named[name] for name in others + indices]))
            values = list(map(self._value_of, operands))
            is_taped = any(type(source) is TapedOp for source, _ in values)
            shapes = tuple(map(shape_of, operands))
            result = op(*args, **kwargs)
            results = list(tensors_in(result))
            self._is_repeatable &= bool(results)
            if is_taped and schema.name == "_local_scalar_dense":
                self._scalars += values
            elif self._scalars and not is_taped and kind in ("Select", "Slice"):
                # `table[i]` reads a one-element tensor i as a number, but is still i's sample's.
                sizes = ((),) * len(self._scalars)
                picked = TapedOp(kinds.POINTWISE, (shape_of(result),), tuple(self._scalars), sizes)
                self._note(picked, results, None)
            if not results or not (is_taped or self._is_detaching):
                return result
            if schema.name in _OVERWRITES:
                values[0] = NOTHING
            kept = {name: value for name, value in named.items() if not _has_tensor(value)}
            if kind in kinds.ROUTING:
                kept |= {name: named[name] for name in indices}
            taped = TapedOp(
                kind, tuple(map(shape_of, results)), tuple(values), shapes, schema.defaults | kept
            )
            if kind not in kinds.KNOWN and not (schema.written or schema.is_random):
                taped.rerun = op, named, operands
            self._note(taped, results, named.get(schema.written or ""))
        return result

    def _note(self, op: TapedOp, results: list[Tensor], written: object) -> None:
        base = dispatch.base_of(written) if isinstance(written, Tensor) else None
        self._clock += written is not None
        self._made.append(op)
        if base is not None and isinstance(written, Tensor) and not base.requires_grad:
            before, self._is_repeatable = self._value_of(base), False
            self._set(base, (_region(kinds.WRITE_REGION, written, base, (before, (op, 0))), 0))
            self._fresh.append(base)
        for output, tensor in enumerate(results):
            gets_a_new_node = tensor is written and torch.is_grad_enabled()
            if gets_a_new_node or not tensor.requires_grad:
                self._set(tensor, (op, output))
                self._fresh.append(tensor)


def _is_view(tensor: Tensor) -> bool:
    return dispatch.base_of(tensor) is not None


def _has_tensor(value: object) -> bool:
    return next(tensors_in(value), None) is not None


def _region(kind: str, view: Tensor, base: Tensor, operands: tuple[Value, ...]) -> TapedOp:
    """Reading or writing the part of `base` that `view` covers."""
    offset = view.storage_offset() - base.storage_offset()
    geometry = {"offset": offset, "view_stride": view.stride(), "base_stride": base.stride()}
    whole, part = shape_of(base), shape_of(view)
    if kind == kinds.READ_REGION:
        return TapedOp(kind, (part,), operands, (whole,), geometry)
    return TapedOp(kind, (whole,), operands, (whole, part), geometry)


def _hold(tensor: Tensor) -> None:
    if not isinstance(tensor, _Followed):
        tensor.__class__ = _followed_type(type(tensor))


def _release(tensor: Tensor) -> None:
    if isinstance(tensor, _Followed):
        tensor.__class__ = tensor.plain_type


class _Local(threading.local):
    def __init__(self) -> None:
        self.tape = Tape()


_local = _Local()


def current() -> Tape:
    return _local.tape


def without_gradient(plain: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for methods such as `detach`, whose result still belongs to the samples."""
    tape = current()
    if tape.calls and tape.is_recording and tensor.grad_fn is not None:
        return tape.watch(plain, (tensor, *args), kwargs, is_detaching=True)
    return plain(tensor, *args, **kwargs)
