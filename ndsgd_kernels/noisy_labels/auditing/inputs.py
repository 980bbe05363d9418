"""Reads the user's features and labels into tensors, or says what is wrong with them."""

from collections.abc import Sequence, Set
from contextlib import suppress
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.common.arrays import as_floats
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.noisy_labels.auditing.report import Task, as_array
from ndsgd_kernels.noisy_labels.places import IGNORE_INDEX

# Whole numbers stored as floats may be classes with any numbering, up to this many values.
MOST_FLOAT_CLASSES = 20


class Labels(NamedTuple):
    task: Task
    given: np.ndarray
    classes: np.ndarray
    # Class numbers [N] with -1 for none, tags [N, L], or quantities [N] with NaN for none.
    values: Tensor
    known: Tensor  # [N]: whether the row has a label


def read_matrix(
    name: str, value: Any, rows: int | None = None, columns: int | None = None
) -> Tensor:
    """`value` as finite floats [N, D], with any further axes flattened."""
    value = as_floats(name, value)
    if value.ndim == 0 or value.numel() == 0:
        raise ValueError(f"{name} must be [rows, columns], got {list(value.shape)}")
    if rows is not None and len(value) != rows:
        raise ValueError(f"{name} has {len(value)} rows, but labels has {rows}")
    matrix = value.detach().reshape(len(value), -1)
    if columns is not None and matrix.shape[1] != columns:
        raise ValueError(f"{name} must have {columns} columns, got {matrix.shape[1]}")
    matrix = matrix.to(accumulator(matrix.dtype)).contiguous()
    if not torch.stack(matrix.aminmax()).isfinite().all():
        bad = (~matrix.isfinite()).any(1).nonzero()[:, 0]
        raise ValueError(f"{name} has NaN or infinity in {len(bad)} rows, first in row {bad[0]}")
    return matrix


def shared_index(features: Any, labels: Any) -> Any:
    """The pandas index of the inputs, or None. Rows are matched by position, so two must agree."""
    indices = [each.index for each in (features, labels) if hasattr(each, "iloc")]
    if (
        len(indices) == 2
        and len(indices[0]) == len(indices[1])
        and not indices[0].equals(indices[1])
        and indices[0].isin(indices[1]).all()
    ):
        raise ValueError("features and labels have the same pandas index in different orders")
    return indices[0] if indices else None


def read_probabilities(value: Any, labels: Labels) -> Tensor | None:
    if value is None:
        return None
    if labels.task == "regression":
        raise ValueError("probabilities are for classes or tags, but the labels are quantities")
    names = labels.classes.tolist()
    if set(getattr(value, "columns", ())) == set(names):
        value = value[names]
    matrix = read_matrix("probabilities", value, len(labels.given), len(names)).float().cpu()
    if matrix.min() < 0 or matrix.max() > 1.001:
        raise ValueError("probabilities must lie between 0 and 1: apply a softmax to logits first")
    return matrix


def read_confirmed(value: Any, rows: int) -> Tensor:
    mask = np.zeros(rows, bool) if value is None else as_array(value)
    if mask.dtype != bool or mask.shape != (rows,):
        raise ValueError(f"confirmed must hold True or False for each of the {rows} rows")
    return torch.from_numpy(mask.copy())


def read_labels(labels: Any, task: Task | None) -> Labels:
    if task is not None and task not in get_args(Task):
        raise ValueError(f"task must be one of {get_args(Task)}, got {task!r}")
    # NumPy would turn a NaN among strings into "nan", and refuse lists of unequal length.
    given = np.array(_from_items(labels) if isinstance(labels, Sequence) else as_array(labels))
    if given.ndim == 2 and given.shape[1] == 1 and task != "multilabel":
        given = given[:, 0]
    if given.ndim not in (1, 2) or given.size == 0:
        raise ValueError(f"labels must be [rows] or [rows, tags], got {list(given.shape)}")
    task = task or _infer_task(given)
    if task == "multilabel":
        return _read_tags(given, getattr(labels, "columns", None))
    if given.ndim != 1:
        raise ValueError(f"labels for {task} must be [rows], got {list(given.shape)}")
    known = ~_missing(given)
    if task == "regression":
        values = np.full(len(given), np.nan)
        values[known] = given[known]
        if np.isinf(values).any():
            raise ValueError(f"labels has infinity in row {np.isinf(values).argmax()}")
        return Labels(task, values, np.empty(0), torch.from_numpy(values), torch.from_numpy(known))
    if given.dtype.kind == "i":
        known &= given != IGNORE_INDEX
    numbers = np.full(len(given), -1)
    classes, numbers[known] = _distinct(given[known])
    return Labels(task, given, classes, torch.from_numpy(numbers), torch.from_numpy(known))


def _from_items(items: Sequence[Any]) -> np.ndarray:
    """Numbers, or rows of 0 and 1, as a numeric array, and anything else as objects."""
    with suppress(ValueError):
        array = np.asarray(items)
        is_lists_of_tags = array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind == "i"
        if array.dtype.kind in "biuf" and not (is_lists_of_tags and array.max() > 1):
            return array
    return np.fromiter(items, object, len(items))


def _missing(given: np.ndarray) -> np.ndarray:
    if given.dtype != object:
        return given != given
    # A comparison with pandas' NA gives NA, and one of NaN with itself gives False.
    return np.array([v is None or str(v == v) != "True" for v in given])


def _infer_task(given: np.ndarray) -> Task:
    if given.ndim == 2 or isinstance(given[0], list | tuple | Set | np.ndarray):
        return "multilabel"
    known = ~_missing(given)
    if given.dtype.kind in "fO" and all(isinstance(v, float) for v in given[known][:100].tolist()):
        values = np.unique(given[known].astype(float))
        # Class numbers count up from 0 or 1. pandas stores them as floats when some are missing.
        counts_up = values.max(initial=0) <= len(values) and values.min(initial=0) >= 0
        if (values != values.round()).any() or (len(values) > MOST_FLOAT_CLASSES and not counts_up):
            return "regression"
    return "classification"


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.unique(values, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"labels must be all strings or all numbers: {error}") from error


def _read_tags(given: np.ndarray, columns: Any) -> Labels:
    if given.ndim == 2:
        if not np.isin(given, (0, 1)).all():
            raise ValueError(
                "labels of shape [rows, tags] must hold only 0 and 1; "
                "audit several regression targets one at a time"
            )
        classes = np.arange(given.shape[1]) if columns is None else np.asarray(columns)
        tags = given.astype(bool)
    else:
        if not all(isinstance(row, list | tuple | Set | np.ndarray) for row in given):
            raise ValueError(
                "multi-label targets must be [rows, tags], or a list of tags for each row"
            )
        classes, numbers = _distinct(np.array([tag for row in given for tag in row], object))
        tags = np.zeros((len(given), len(classes)), bool)
        tags[np.arange(len(given)).repeat([len(row) for row in given]), numbers] = True
    return Labels(
        "multilabel", tags, classes, torch.from_numpy(tags), torch.ones(len(tags), dtype=torch.bool)
    )
