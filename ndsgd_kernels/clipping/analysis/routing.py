"""Follows rows that an op moves, by applying the same op to a map of their owners.

A map has size 1 on the axes along which the owner stays the same, so `hidden[mask]` on
[B, T, D] indexes a [B, T, 1] map, and gives the [selected, 1] owners of its result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ndsgd_kernels.clipping._torch import saved
from ndsgd_kernels.clipping._torch.nodes import Node, Shape
from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.analysis.axes import index_ranks, is_mask, worked_axes
from ndsgd_kernels.clipping.analysis.graph import Vertex
from ndsgd_kernels.clipping.analysis.layout import NOBODY, Layout, agreed
from ndsgd_kernels.clipping.recording.inputs import counts_above, packed_sequences

Maps = dict[int, Tensor]  # the owners of each operand that has any


@dataclass(slots=True)
class Routed:
    owners: Tensor
    adds_gaps: bool = False
    is_mixed: bool = False  # each row is named after a sample, but draws on others too


def route(op: Vertex, owned: dict[int, Layout], output: int) -> Routed | None:
    """The owners of an output of an op in `ROUTES`, or None if samples meet in an element."""
    # Made where the index is, since a copy from the host cannot be captured in a CUDA graph.
    device = op.read(_device_of_indices) if op.kind == "Index" else None
    maps = {index: each.owner_map(op.input_shape(index), device) for index, each in owned.items()}
    return ROUTES[op.kind](op, maps, output)


def _device_of_indices(node: Node) -> torch.device:
    return next(each.device for each in saved.peek(node, "indices") if each is not None)


def _expanded(owners: Tensor, shape: Shape, axes: Any) -> Tensor:
    return owners.expand([shape[a] if a in axes else size for a, size in enumerate(owners.shape)])


def _beside(owners: Tensor, index: Tensor) -> Tensor:
    return owners.to(index.device, non_blocking=True) if owners.is_cpu else owners


def _part(op: Vertex, maps: Maps, output: int) -> Routed:
    shape = op.input_shape(0)
    (axis,) = worked_axes(op, len(shape))
    owners = _expanded(maps[0], shape, [axis])
    if op.kind in ("Select", "Unbind"):
        return Routed(owners.select(axis, op.setting("index") if op.kind == "Select" else output))
    if op.kind == "Slice":
        rows = slice(*map(op.setting, ("start", "end", "step")))
        return Routed(owners[(slice(None),) * axis + (rows,)])
    start = sum(each[axis] for each in op.shapes[:output])
    return Routed(owners.narrow(axis, start, op.shapes[output][axis]))


def _join(op: Vertex, maps: Maps, output: int) -> Routed | None:
    result = op.shapes[0]
    (axis,) = worked_axes(op, len(result))
    pieces, sizes = [], []
    for index, shape in enumerate(op.operand_shapes):
        piece = maps.get(index)
        if op.kind == "Stack":
            piece, size = piece if piece is None else piece.unsqueeze(axis), 1
        elif shape is None:
            return None
        else:
            size = shape[axis] if len(shape) == len(result) else 0  # cat skips a 1-D empty tensor
        if size:
            pieces.append(torch.full([1] * len(result), NOBODY) if piece is None else piece)
            sizes.append(size)
    device = next((piece.device for piece in pieces if not piece.is_cpu), None)
    common = [max(piece.shape[a] for piece in pieces) for a in range(len(result))]
    wide = [
        piece.to(device).expand(*common[:axis], size, *common[axis + 1 :])
        for piece, size in zip(pieces, sizes, strict=True)
    ]
    return Routed(torch.cat(wide, axis), adds_gaps=len(maps) < len(op.inputs))


def _reorder(op: Vertex, maps: Maps, output: int) -> Routed | None:
    shape = op.input_shape(0)
    if not (axes := op.setting("dims")):  # rolled as one flat line
        return None
    owners = _expanded(maps[0], shape, [axis % len(shape) for axis in axes])
    return Routed(
        owners.flip(axes) if op.kind == "Flip" else owners.roll(op.setting("shifts"), axes)
    )


def _repeat(op: Vertex, maps: Maps, output: int) -> Routed:
    result = op.shapes[0]
    owners = maps[0].reshape((1,) * (len(result) - maps[0].ndim) + tuple(maps[0].shape))
    copies = [1 if size == 1 else result[a] // size for a, size in enumerate(owners.shape)]
    return Routed(owners.repeat(copies))


def _pad(op: Vertex, maps: Maps, output: int) -> Routed:
    owners, pad = maps[0], op.setting("pad")
    pad = [0 if owners.shape[-1 - place // 2] == 1 else each for place, each in enumerate(pad)]
    return Routed(F.pad(owners, pad, value=NOBODY), adds_gaps=True)


def _unfold(op: Vertex, maps: Maps, output: int) -> Routed:
    axis = op.setting("dimension")
    owners = _expanded(maps[0], op.input_shape(0), [axis % maps[0].ndim])
    return Routed(owners.unfold(axis, op.setting("size"), op.setting("step")))


def _compact_index(node: Node) -> Tensor:
    """Without the axes that `expand` added: PyTorch Geometric's [edges, D] is [edges, 1]."""
    index = saved.peek(node, "index")
    return index[tuple(slice(None if stride else 1) for stride in index.stride())]


def _gather(op: Vertex, maps: Maps, output: int) -> Routed | None:
    if (owners := maps.get(0)) is None:
        return None
    shape = op.input_shape(0)
    (axis,) = worked_axes(op, len(shape))
    index = op.read(_compact_index) if op.kind == "Gather" else op.values("index")
    owners = _expanded(_beside(owners, index), shape, [axis])
    if op.kind == "IndexSelect":
        return Routed(owners.index_select(axis, index))
    owners = owners[tuple(slice(None if a == axis else n) for a, n in enumerate(op.shapes[0]))]
    return Routed(torch.take_along_dim(owners, index, axis))


def _one_index(node: Node, place: int) -> Tensor:
    return saved.peek(node, "indices")[place]


def _index(op: Vertex, maps: Maps, output: int) -> Routed | None:
    """An index along which the owner stays the same is not even read, as i in x[arange(B), i]."""
    if (owners := maps.get(0)) is None:
        return None
    shape, axis = op.input_shape(0), 0
    entries: list[Any] = []
    for place, rank in enumerate(op.read(index_ranks)):
        axes = range(axis, axis + (rank[0] if rank else 1))
        axis = axes.stop
        if rank is None:
            entries.append(slice(None))
        elif any(owners.shape[a] != 1 for a in axes):
            entries.append(index := op.read(_one_index, place))
            owners = _expanded(_beside(owners, index), shape, axes)
        else:
            entries += [owners.new_zeros([1] * rank[1])] * len(axes)
    return Routed(owners[tuple(entries)])


def _masked_select(op: Vertex, maps: Maps, output: int) -> Routed | None:
    if 0 not in maps:
        return None
    mask = op.values("mask")
    return Routed(_beside(maps[0], mask).expand(op.input_shape(0)).masked_select(mask))


def _collect(op: Vertex, maps: Maps, axis: int, index: Tensor, owners: Tensor) -> Routed | None:
    """Rows `owners`, sent along `axis` to the places in `index`, over what operand 0 held."""
    index, owners = torch.broadcast_tensors(index.long(), _beside(owners, index))
    size = list(owners.shape)
    size[axis] = op.shapes[0][axis]
    highest = owners.new_full(size, NOBODY).scatter_reduce_(axis, index, owners, "amax")
    if ((highest.gather(axis, index) == owners) | (owners == NOBODY)).all():
        return _over(highest, maps.get(0))
    # Message passing: row i is sample i's if that sample is among those that it draws on.
    hears_itself = owners.new_zeros(size).scatter_add_(axis, index, (owners == index).long())
    if not hears_itself.all() or int(owners.max()) >= size[axis]:
        return None
    rows = [-1 if a == axis else 1 for a in range(len(size))]
    return Routed(torch.arange(size[axis]).view(rows), is_mixed=True)


def _over(written: Tensor, before: Tensor | None) -> Routed | None:
    if before is None:
        return Routed(written, adds_gaps=True)
    before = before.to(written.device)
    if ((written != before) & (written != NOBODY) & (before != NOBODY)).any():
        return None
    return Routed(torch.maximum(written, before))


def _scatter(op: Vertex, maps: Maps, output: int) -> Routed | None:
    result = op.shapes[0]
    if 1 not in maps or not result or (op.is_taped and len(op.inputs) < 3):
        return None
    (axis,) = worked_axes(op, len(result))
    if op.kind.startswith("Index"):
        index = op.values("index").view([-1 if a == axis else 1 for a in range(len(result))])
    else:
        index = op.read(_compact_index)
    if any(1 != a != b != 1 for a, b in zip(index.shape, maps[1].shape, strict=True)):
        return None  # only a part of the source is used
    return _collect(op, maps, axis, index, maps[1])


def _index_put(op: Vertex, maps: Maps, output: int) -> Routed | None:
    result, ranks = op.shapes[0], op.read(index_ranks)
    if 1 not in maps or None in ranks:
        return None
    entries = [op.read(_one_index, place) for place in range(len(ranks))]
    axes = [a for each in entries for a in (each.nonzero().unbind(1) if is_mask(each) else [each])]
    count = len(axes)
    flat = torch.zeros((), dtype=torch.int64)
    for index, size in zip(axes, result, strict=False):
        flat = flat * size + index.to(axes[0].device) % size
    # The values are [*the indices' shape, *the axes that are not indexed].
    ndim = flat.ndim + len(result) - count
    owners = maps[1].reshape((1,) * (ndim - maps[1].ndim) + tuple(maps[1].shape[-ndim:]))
    rest = owners.shape[flat.ndim :]
    owners = _beside(owners, flat).expand(*flat.shape, *rest).reshape(-1, *rest)
    written = owners.new_full([torch.Size(result[:count]).numel(), *rest], NOBODY)
    written[flat.flatten()] = owners
    if not ((written[flat.flatten()] == owners) | (owners == NOBODY)).all():
        return None
    return _over(written.view(*result[:count], *rest), maps.get(0))


def _masked_scatter(op: Vertex, maps: Maps, output: int) -> Routed | None:
    if 1 not in maps or (op.is_taped and len(op.inputs) < 3):
        return None
    mask = op.values("mask")
    owners = _beside(maps[1], mask).expand(op.input_shape(1))
    return _over(owners.new_full(op.shapes[0], NOBODY).masked_scatter_(mask, owners), maps.get(0))


def _bags(op: Vertex, maps: Maps, output: int) -> Routed | None:
    """Taped, so the operands end with the ids and the offsets."""
    ids = len(op.inputs) - 2
    if not op.is_taped or ids not in maps or output:
        return None
    offsets = op.values("offsets")
    places = torch.arange(op.input_shape(ids)[0], device=offsets.device)
    bags = torch.searchsorted(offsets[: op.shapes[0][0]].long(), places, right=True) - 1
    routed = _collect(op, {}, 0, bags[:, None], maps[ids][:, None])
    return None if routed is None or routed.is_mixed else routed


def _image_of_each_box(node: Node) -> Tensor:
    return saved.peek(node, "rois")[:, 0].long()


def _region_pool(op: Vertex, maps: Maps, output: int) -> Routed | None:
    if 0 not in maps or (owners := agreed(maps[0], [1, 2, 3])) is None:
        return None
    images = op.read(_image_of_each_box)
    return Routed(_expanded(_beside(owners, images), op.input_shape(0), [0])[images])


def _pack(op: Vertex, maps: Maps, output: int) -> Routed | None:
    if output or 0 not in maps:
        return None
    sizes = counts_above(op.values("lengths")) if op.is_taped else op.values("result1")
    owners = _expanded(maps[0], op.input_shape(0), [0, 1])
    owners = owners.transpose(0, 1) if op.setting("batch_first") else owners
    return Routed(owners[torch.repeat_interleave(sizes), packed_sequences(sizes)])


def step_sizes(node: Node) -> tuple[int, ...]:
    return node.sizes


def _sequences(op: Vertex, maps: Maps, output: int) -> Routed | None:
    """Rows in a PackedSequence's order, each of which draws on the others of its sequence."""
    sizes = op.read(step_sizes)
    sequences = packed_sequences(torch.tensor(sizes))
    if 0 not in maps:  # only the initial state is the samples', as in a decoder
        return next((Routed(m.expand(sizes[0], -1)[sequences]) for m in maps.values()), None)
    rows = _expanded(maps[0].cpu(), op.input_shape(0), [0])
    if rows.numel() != len(rows):
        return None
    first = rows[: sizes[0]]
    is_mixed = not torch.equal(first[sequences], rows)
    if op.kind == kinds.UNPACK:
        return None if is_mixed else Routed(first[None])
    initial = (each.cpu() for index, each in maps.items() if index > 1)
    return Routed(rows, is_mixed=is_mixed or any((each != first).any() for each in initial))


def _left_diagonal(node: Node, name: str) -> Tensor:
    left = saved.peek(node, name)
    return left.to_dense().diagonal() != 0


def _mix_rows(op: Vertex, maps: Maps, output: int) -> Routed | None:
    """`adjacency @ x`: row i is still sample i's, if that sample is among those it draws on."""
    right = len(op.inputs) - 1
    if op.is_taped or list(maps) != [right] or op.input_shape(right) != op.shapes[0]:
        return None
    if op.inputs[right - 1] is not None or maps[right].shape[1] != 1:
        return None
    has_loops = op.read(_left_diagonal, kinds.MATMULS[op.kind][0]).all()
    return Routed(maps[right], is_mixed=True) if has_loops else None


def _region(op: Vertex, view: Shape, base: Shape) -> list[tuple[int, int | None, int]] | None:
    """For each axis of the base: where a view starts on it, its own axis along it, and the step."""
    offset, strides = op.setting("offset"), op.setting("base_stride")
    free = {stride: a for a, stride in enumerate(op.setting("view_stride")) if view[a] != 1}
    found: dict[int, tuple[int, int | None, int]] = {}
    for axis in sorted(range(len(base)), key=lambda a: -strides[a]):
        start, own, step = 0, None, 1
        if base[axis] != 1 and strides[axis]:
            start, offset = divmod(offset, strides[axis])
            if stride := next((s for s in free if s and s % strides[axis] == 0), 0):
                own, step = free.pop(stride), stride // strides[axis]
        if start + (0 if own is None else (view[own] - 1) * step) >= base[axis]:
            return None
        found[axis] = start, own, step
    return None if offset or any(free) else [found[axis] for axis in range(len(base))]


def _read_region(op: Vertex, maps: Maps, output: int) -> Routed | None:
    view, base = op.shapes[0], op.input_shape(0)
    if _region(op, view, base) is None:
        return None
    whole = torch.empty_strided(base, op.setting("base_stride"), dtype=torch.int64).copy_(maps[0])
    return Routed(whole.as_strided(view, op.setting("view_stride"), op.setting("offset")))


def _write_region(op: Vertex, maps: Maps, output: int) -> Routed | None:
    """`batch[i, :, :h, :w] = image` makes all of row i that image's, padding included."""
    base, view = op.shapes[0], op.input_shape(1)
    if 1 not in maps:
        return Routed(maps[0])
    if (region := _region(op, view, base)) is None:
        return None
    source = maps[1].cpu()
    varying = [
        a for a, (_, own, _) in enumerate(region) if own is not None and source.shape[own] > 1
    ]
    partial = [
        a for a, (_, own, _) in enumerate(region) if base[a] > (1 if own is None else view[own])
    ]
    axes = varying or partial[:1]
    written = torch.full([base[a] if a in axes else 1 for a in range(len(base))], NOBODY)
    lengths = [1 if own is None else view[own] for _, own, _ in region]
    window = tuple(
        slice(start, start + length * step, step) if a in axes else slice(None)
        for a, ((start, _, step), length) in enumerate(zip(region, lengths, strict=True))
    )
    order = [own for _, own, _ in region if own is not None]
    source = source.permute(order + [a for a in range(source.ndim) if a not in order])
    written[window] = source.reshape([lengths[a] if a in varying else 1 for a in range(len(base))])
    return _over(written, maps.get(0))


ROUTES: dict[str, Callable[[Vertex, Maps, int], Routed | None]] = {
    **dict.fromkeys(kinds.PARTS, _part),
    **dict.fromkeys(kinds.JOINS, _join),
    **dict.fromkeys(kinds.SCATTERS, _scatter),
    **dict.fromkeys(kinds.REGION_POOLS, _region_pool),
    **dict.fromkeys(("Flip", "Roll"), _reorder),
    **dict.fromkeys(("Gather", "IndexSelect"), _gather),
    **dict.fromkeys(("IndexPut", "IndexPutImpl"), _index_put),
    **dict.fromkeys(("EmbeddingBag", "EmbeddingBagForwardOnly"), _bags),
    **dict.fromkeys(("Mm", "Addmm"), _mix_rows),
    **dict.fromkeys((kinds.TIME_SCAN, kinds.UNPACK), _sequences),
    "ConstantPadNd": _pad,
    "Index": _index,
    "MaskedScatter": _masked_scatter,
    "MaskedSelect": _masked_select,
    "PackPaddedSequence": _pack,
    "Repeat": _repeat,
    "Unfold": _unfold,
    kinds.READ_REGION: _read_region,
    kinds.WRITE_REGION: _write_region,
}
