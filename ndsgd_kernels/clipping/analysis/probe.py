"""Finds where an unfamiliar op takes the samples, by watching where NaNs go.

Each sample is poisoned in its own half of the rounds. No such set contains another, so the rounds
in which an element is hit name one sample, or show that several reach it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping._torch.nodes import Node, Shape
from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.analysis.graph import Vertex
from ndsgd_kernels.clipping.analysis.layout import (
    NOBODY,
    Digit,
    Layout,
    agreed,
    from_owners,
    in_order,
)
from ndsgd_kernels.clipping.recording.tape import tensors_in

SEVERAL = -2
# The rounds grow as the logarithm of this, and the table of their sets as this.
MOST_PROBED_ROWS = 1 << 16


@functools.lru_cache(maxsize=8)
def _codes(count: int) -> tuple[Tensor, Tensor]:
    """Which samples each round poisons, and the owner that each set of rounds names."""
    rounds = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= count)
    subsets = itertools.islice(itertools.combinations(range(rounds), rounds // 2), count)
    codes = torch.tensor([sum(1 << bit for bit in subset) for subset in subsets])
    owners = torch.full((1 << rounds,), SEVERAL, dtype=torch.int32)
    owners[0] = NOBODY
    owners[codes] = torch.arange(count, dtype=torch.int32)
    return (codes >> torch.arange(rounds)[:, None] & 1).bool(), owners


def _decode(count: int, hit_by: Callable[[Tensor], dict[int, Tensor]]) -> dict[int, Tensor]:
    rounds, owners = _codes(count)
    hits: dict[int, Tensor] = {}
    for bit, poisoned in enumerate(rounds):
        for index, hit in hit_by(poisoned).items():
            if index not in hits:
                hits[index] = torch.zeros_like(hit, dtype=torch.int32)
            hits[index].add_(hit, alpha=1 << bit)
    return {index: owners.to(hit.device)[hit] for index, hit in hits.items() if hit.numel()}


def gradient_owners(
    op: Vertex, layouts: dict[int, Layout], wanted: list[int], count: int
) -> dict[int, Tensor]:
    """Whose gradient reaches each element of the wanted inputs. One without any is left out."""
    _note_evidence(op)
    device = nodes.output_device(op.node)

    def reached(values: Tensor) -> dict[int, Tensor]:
        grads: list[Tensor | None] = [None] * len(op.shapes)
        for output, layout in layouts.items():
            shape, dtype = op.shapes[output], nodes.output_dtype(op.node, output)
            grads[output] = (
                layout.spread(values.to(device, dtype), shape).expand(shape).contiguous()
            )
        results = op.run(grads)
        return {index: grad != 0 for index in wanted if (grad := results[index]) is not None}

    found = _decode(count, lambda poisoned: reached(torch.where(poisoned, math.nan, 0.0)))
    if nodes.is_python(op.node):  # it may remove NaNs, and still pass a gradient on
        for index, hit in reached(torch.linspace(1, 2, count)).items():
            if index in found:
                found[index].masked_fill_((found[index] == NOBODY) & hit, SEVERAL)
    return found


def _plain_settings(node: Node) -> dict[str, object] | None:
    """None if the node keeps something that cannot be compared from step to step."""
    settings = nodes.all_settings(node)
    return settings if all(map(_is_plain, settings.values())) else None


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str | torch.dtype | torch.device)


def _note_evidence(op: Vertex) -> None:
    """What a probe finds holds in later steps only if the node shows all that it goes by."""
    hides_state = op.kind in ("CopySlices", "AsStrided") or "CppNode" in op.kind
    if hides_state or op.read(saved.holds_indices) or op.read(_plain_settings) is None:
        op.evidence.is_complete = False


def gradient_layout(op: Vertex, owners: Tensor, batch: int, has_gaps: bool) -> Layout | None:
    """The coarsest layout that fits what `gradient_owners` found, or None if samples mix.

    Without `has_gaps`, what is vacant has no gradient, so it may count as any sample's.
    """
    if owners.min() == SEVERAL:
        return None
    shape = tuple(owners.shape)
    for axis in reversed(range(owners.ndim)):
        # The last axis that is left keeps its vacant rows, which another gradient may fill.
        is_last = owners.numel() == owners.shape[axis]
        line = agreed(owners, [axis])
        if line is not None and (not is_last or (owners == line).all()):
            owners = line
    layout = Layout.of_map(owners.long().cpu(), shape, has_gaps)
    if (regular := in_order(layout, batch)) is None:
        op.evidence.is_complete = False  # the values may have decided which rows are vacant
    return regular or layout


def result_layout(op: Vertex, output: int, owned: dict[int, Layout], batch: int) -> Layout | None:
    """The layout of an autograd node's output, given its inputs'. Only its backward can be run.

    So each likely layout is tried, and one stands if each sample's gradient goes back to that
    sample's own inputs. Failing that, each axis is tried as rows made from one sample each.
    """
    shape = op.shapes[output]
    maps = {index: layout.owner_map(op.input_shape(index)) for index, layout in owned.items()}
    # A join or a write may add rows that are nobody's, which a guess would hand out.
    adds_rows = op.kind == "Cat" or (op.kind in kinds.WRITES and 0 not in owned)
    for layout in () if adds_rows else _likely_layouts(op, shape, owned, batch):
        found = gradient_owners(op, {output: layout}, list(owned), batch)
        pairs = [(each, maps[index].to(each.device)) for index, each in found.items()]
        is_witnessed = [bool((a != NOBODY).any()) for a, _ in pairs]
        # What is written may cover all that was there, but each other input must be reached.
        if (
            any(is_witnessed)
            and all(is_witnessed[1:])
            and all(((a == b) | (a == NOBODY) | (b == NOBODY)).all() for a, b in pairs)
        ):
            return layout
    op.evidence.is_complete = False
    for axis, size in sorted(enumerate(shape), key=lambda each: each[1] != batch):
        if 1 < size <= MOST_PROBED_ROWS:
            found = gradient_owners(op, {output: Layout.along(shape, axis)}, list(owned), size)
            if (owners := _owners_of_rows(found, maps, size)) is not None:
                rows = owners.view([-1 if a == axis else 1 for a in range(len(shape))])
                return from_owners(rows, shape, batch)
    return None


def _likely_layouts(
    op: Vertex, shape: Shape, owned: dict[int, Layout], batch: int
) -> Iterator[Layout]:
    seen = set()
    for index, layout in owned.items():
        source = op.input_shape(index)
        if layout.digits and source[:-1] == shape[:-1] and source:  # only the features differ
            scaled = [(size, stride * shape[-1] // source[-1]) for size, stride in layout.digits]
            if all(stride % source[-1] == 0 for _, stride in layout.digits) or source == shape:
                digits = tuple(Digit(*each) for each in scaled)
                seen.add((digits, layout.owners is None))
                yield layout if source == shape else Layout(digits, layout.owners, layout.has_gaps)
    for axis, size in enumerate(shape):
        below = math.prod(shape[axis + 1 :])
        for width in dict.fromkeys((size // batch, 1)) if size % batch == 0 else ():
            if ((digits := (Digit(batch, below * width),)), True) not in seen:
                yield Layout(digits)


def _owners_of_rows(found: dict[int, Tensor], maps: dict[int, Tensor], size: int) -> Tensor | None:
    owners = torch.full((size,), NOBODY)
    claims = []
    for index, rows in found.items():
        rows = rows.cpu().long()
        samples = maps[index].cpu().expand(rows.shape)
        if ((rows == SEVERAL) & (samples != NOBODY)).any():
            return None
        is_claimed = (rows >= 0) & (samples != NOBODY)
        claims.append((rows[is_claimed], samples[is_claimed]))
        owners[claims[-1][0]] = claims[-1][1]
    agrees = all(torch.equal(owners[rows], samples) for rows, samples in claims)
    return owners if agrees and (owners != NOBODY).any() else None


def taped_layouts(op: Vertex, owned: dict[int, Layout], batch: int) -> dict[int, Layout]:
    """The layouts of a taped op's outputs. It kept its arguments, so it can be run on NaNs."""
    if op.node.rerun is None or op.kind in kinds.KNOWN:
        return {}
    function, named, operands = op.node.rerun
    owned = {index: each for index, each in owned.items() if _can_be_nan(operands[index])}
    op.evidence.is_complete = False

    def reached(poison: Callable[[Tensor], Tensor], poisoned: Tensor) -> dict[int, Tensor]:
        changed = {}
        for index, layout in owned.items():
            tensor = operands[index]
            chosen = layout.spread(poisoned.to(tensor.device), op.input_shape(index))
            changed[id(tensor)] = torch.where(chosen, poison(tensor), tensor)
        arguments = {name: _replaced(value, changed) for name, value in named.items()}
        results = zip(tensors_in(function(**arguments)), plain, strict=True)
        return {n: a != b for n, (a, b) in enumerate(results) if a.layout == torch.strided}

    plain = list(tensors_in(function(**named)))
    found: dict[int, Tensor] = {}
    # Some ops, such as a factorisation, reject NaNs.
    for poison in (lambda x: x * math.nan, lambda x: 1.7 * x + 0.3) if owned else ():
        with suppress(RuntimeError):  # which is also how a result whose size changes fails
            found = _decode(batch, functools.partial(reached, poison))
            break
    reached_at_all = {output: each for output, each in found.items() if each.max() != NOBODY}
    layouts = {n: gradient_layout(op, each, batch, True) for n, each in reached_at_all.items()}
    return {output: layout for output, layout in layouts.items() if layout is not None}


def _can_be_nan(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex())


def _replaced(value: object, changed: dict[int, Tensor]) -> object:
    if isinstance(value, list | tuple):
        return [_replaced(each, changed) for each in value]
    return changed.get(id(value), value)
