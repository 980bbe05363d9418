"""Lets a function of tensors take whatever `numpy.asarray` takes, and give NumPy back."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

Array = Tensor | ArrayLike

LARGEST_EXACT_INTEGER = 2**53


def as_tensor(name: str, value: object) -> Tensor:
    """`value` as a tensor that must not be written to. It shares an array's memory if it can."""
    if isinstance(value, Tensor):
        return value
    try:
        array = np.asarray(value)
        if array.ndim == 0 and array.dtype == object:
            raise TypeError("it is not a dense array")
        if array.dtype.char in "Og":  # a data frame of mixed columns, or long doubles
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers, got {type(value).__name__}: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    if isinstance(value, np.ma.MaskedArray):
        array = np.where(value.mask, np.nan, array)
    flags = array.flags
    if not (flags.aligned and array.dtype.isnative and min(array.strides, default=0) >= 0):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif not flags.writeable:  # torch would warn, and a copy of a mapped file may not fit
        writable = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=writable, owner=array))
    return torch.from_numpy(array)


def as_floats(name: str, value: object) -> Tensor:
    """`as_tensor`, with integers in the narrower of float32 and float64 that holds their type."""
    tensor = as_tensor(name, value)
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor
    if tensor.itemsize <= 2:
        return tensor.float()
    floats = tensor.double()
    if tensor.itemsize == 8 and (floats.abs() >= LARGEST_EXACT_INTEGER).any():
        raise ValueError(
            f"{name} holds integers of 2**53 or more, which float64 would round: "
            "subtract an offset, or convert it yourself"
        )
    return floats


def as_numpy(result: Any) -> Any:
    """A tensor as an array, or as a NumPy scalar if it has no axes; likewise a tuple's items."""
    if isinstance(result, tuple):
        return tuple(map(as_numpy, result))
    array = result.numpy(force=True)
    return array if array.ndim else array[()]


class TakesArrays(Protocol[P, R_co]):
    @overload
    def __call__(self, x: Tensor, *args: P.args, **options: P.kwargs) -> R_co: ...
    @overload
    def __call__(self, x: ArrayLike, *args: P.args, **options: P.kwargs) -> Any: ...


def takes_arrays(
    function: Callable[Concatenate[Tensor, P], R], shortcut: Callable[..., Any] | None = None
) -> TakesArrays[P, R]:
    """`function` gets its first argument, `x`, as floats, and returns the kind of `x`.

    `shortcut` sees the arguments first, and answers in its place unless it returns None.
    """

    @functools.wraps(function)
    def wrapper(x: Any, *args: Any, **options: Any) -> Any:
        if shortcut and (result := shortcut(x, *args, **options)) is not None:
            return result
        result = function(as_floats("x", x), *args, **options)
        return result if isinstance(x, Tensor) else as_numpy(result)

    return wrapper


def takes_arrays_after(
    shortcut: Callable[..., Any],
) -> Callable[[Callable[Concatenate[Tensor, P], R]], TakesArrays[P, R]]:
    return functools.partial(takes_arrays, shortcut=shortcut)
