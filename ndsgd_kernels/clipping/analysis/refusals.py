"""The errors of an analysis. Each names a parameter, the cause, and a way out."""

import math

from ndsgd_kernels.clipping.analysis.dependence import Dependence
from ndsgd_kernels.clipping.analysis.graph import Vertex
from ndsgd_kernels.clipping.analysis.ownership import Ownership
from ndsgd_kernels.clipping.errors import ClippingError

_OWNERS = "clipper.declare_batch(x, owners=ids)"


def calls(name: str, count: int) -> ClippingError:
    if not count:
        return outside_the_forward(name, is_declared=False)
    return ClippingError(
        f"{name} is used by {count} forward passes in one backward. If they saw different "
        "samples, concatenate the batches, or give loss_scale and run a backward for each. If "
        "they saw the same samples, call clipper.declare_batch(x) before this backward"
    )


def no_batch_axis(name: str) -> ClippingError:
    return ClippingError(
        f"the model got no tensor with a batch axis, so the samples of {name} are unknown. Call "
        "clipper.declare_batch(output), on a result with a row for each sample, before backward"
    )


def declarations_differ(length: int, batch: int) -> ClippingError:
    return ClippingError(
        f"one declaration has {length} samples and another has {batch}. Where a sample has several "
        f"rows, or none, say whose each is with {_OWNERS}"
    )


def owners_unused(name: str) -> ClippingError:
    return ClippingError(
        f"the tensor that was declared with owners is not one that {name} was used on. Declare the "
        "very tensor that the model is called with, or declare it before it is copied"
    )


def rows_differ(name: str, rows: int, batch: int) -> ClippingError:
    return ClippingError(
        f"{name} is used on an input of {rows} rows, but {batch} samples were declared. Say whose "
        f"each row is with {_OWNERS}"
    )


def list_has_two_readings(name: str, length: int, rows: int) -> ClippingError:
    return ClippingError(
        f"cannot tell whether the list that {name} was used on holds {length} samples, or views of "
        f"{rows} samples. Call clipper.declare_batch({length}) if each tensor is a sample, or "
        "clipper.declare_batch(tensor) on each if its rows are"
    )


def second_input_has_two_readings(name: str, first: str, second: str) -> ClippingError:
    return ClippingError(
        f"cannot tell whether the rows of {second!r}, on which {name} is used, are the samples of "
        f"{first!r} again, or are shared by all of them. Call clipper.declare_batch on both inputs "
        "if they are the same samples, or on the one that holds the samples"
    )


def time_first(name: str) -> ClippingError:
    return ClippingError(
        f"the model mixes the rows of its input on the way to {name}, but not the columns. Pass "
        "batch_dim=1 if the samples lie along axis 1, or batch_dim=0 to clip each sample's "
        "gradient through the mixing"
    )


def other_input(name: str, first: str, other: str) -> ClippingError:
    return ClippingError(
        f"cannot tell which input holds the samples of {name}: {first!r} comes first, but the "
        f"graph has its rows along {other!r}. Call clipper.declare_batch on the one that does"
    )


def penalty_or_data(name: str) -> ClippingError:
    return ClippingError(
        f"cannot tell whether a term on {name} is a penalty or the samples' own: it takes a tensor "
        "with the shape of the batch that did not come through the model's inputs. Compute it "
        "inside the model's forward if it is data, or give a penalty a backward() of its own"
    )


def unowned(
    vertex: Vertex, dependence: Dependence, ownership: Ownership, is_declared: bool
) -> ClippingError:
    """The loss rests on `vertex`, which has a parameter behind it and no layout."""
    name = dependence.parameter_behind(vertex)
    start = f"cannot tell which part of the gradient of {name} is due to which sample: "
    if vertex not in ownership.fed:
        if vertex not in dependence.observed:
            return outside_the_forward(name, is_declared)
        return ClippingError(
            f"{start}it is used on an input that does not hold the {ownership.batch} samples. Say "
            f"whose that input's rows are with {_OWNERS}, or list the parameter in exclude"
        )
    ownership.of(vertex, 0)
    lost = [op for op in ownership.layouts if op in ownership.mixing and not ownership.layouts[op]]
    if math.prod(vertex.shapes[0]) == 1:
        return ClippingError(
            f"{start}it acts on a total over the batch. Apply it to each sample's loss before the "
            "mean is taken, or list it in exclude"
        )
    cause = f"{lost[0].kind} sums the samples" if lost else "an op that cannot be followed comes"
    return ClippingError(
        f"{start}{cause} before it is used. If the samples are not axis 0 of the first input, pass "
        f"batch_dim or call clipper.declare_batch(x); if a sample has several rows, as a graph "
        f"does, call {_OWNERS}; or declare a result that has a row for each sample"
    )


def outside_the_forward(name: str, is_declared: bool) -> ClippingError:
    how = "before the work on x" if is_declared else "first"
    return ClippingError(
        f"{name} met a tensor that did not come from the inputs of a call of the attached model, "
        "so attach cannot tell its samples. Call the model itself, or clipper.declare_batch(x) "
        f"{how}. If the term is a penalty, give it a backward() of its own, after "
        "clipper.declare_batch(0)"
    )
