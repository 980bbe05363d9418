"""Per-sample norms of parameters that are tied, reused, reparametrised or used by unknown ops."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping.analysis.graph import Edge, Operand, Vertex
from ndsgd_kernels.clipping.analysis.plan import SharedSubgraph
from ndsgd_kernels.clipping.analysis.use import Segments
from ndsgd_kernels.clipping.execution.derived import CHUNK_ELEMENTS
from ndsgd_kernels.clipping.execution.rules.embedding import Bags, Lookup
from ndsgd_kernels.clipping.execution.rules.fused_head import Logits
from ndsgd_kernels.clipping.execution.rules.general import Replay
from ndsgd_kernels.clipping.execution.sample_grads import Dense, Outer, Ragged, SampleGrads
from ndsgd_kernels.common.precision import accumulator, widest
from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms

Pieces = dict[Operand, SampleGrads]


def shared_norms(
    subgraph: SharedSubgraph, kept: Pieces, replays: dict[Operand, Replay], batch: int
) -> dict[Vertex, Tensor]:
    """Each sample's squared norm, for each parameter of the subgraph."""
    fast = {operand: kept[operand] for operand in subgraph.operands if operand in kept}
    general = {operand: replays[operand] for operand in subgraph.operands if operand in replays}
    leaves, found = subgraph.leaves, {}
    if fast and not general:
        if subgraph.is_one_matrix and (norms := _tied_matrix(fast)) is not None:
            return {leaves[0]: norms}
        if (shortcut := subgraph.shortcut) is not None:
            with saved.revisiting([vertex.node for vertex in subgraph.vertices]):
                norms, fast = shortcut.run(*fast.values())
            found[shortcut.leaf] = norms.clamp(min=0)
            leaves = [leaf for leaf in leaves if leaf is not shortcut.leaf]
    if not ((fast or general) and leaves):
        return found
    vertices = _between([*fast, *general], subgraph)
    with nodes.without_hooks([leaf.leaf for leaf in leaves]):
        elements = sum(math.prod(shape) for vertex in vertices for shape in vertex.shapes)
        chunk = min(batch, CHUNK_ELEMENTS // elements)
        is_batchable = not any(nodes.is_python(each.node) or each.is_hooked for each in vertices)
        if chunk > 1 and not general and is_batchable:
            with suppress(RuntimeError):  # vmap lacks some backward ops; the loop has them all
                return found | _in_chunks(vertices, leaves, fast, general, batch, chunk)
        return found | _in_chunks(vertices, leaves, fast, general, batch, 1)


def _between(operands: list[Operand], subgraph: SharedSubgraph) -> list[Vertex]:
    members, found = set(subgraph.vertices), dict[Vertex, None]()
    stack = [op.source(index)[0] for op, index in operands]
    while stack:
        if (vertex := stack.pop()) in members and vertex not in found:
            found[vertex] = None
            stack += [edge[0] for edge in vertex.inputs if edge]
    return list(found)


def join_uses(subgraph: SharedSubgraph, kept: Pieces) -> None:
    """Move a reused tensor's products into one of its uses, and its dense gradients likewise."""
    if len(subgraph.operands) == 1:
        return
    products: dict[Operand, Outer | Ragged] = {}
    is_one_matrix = subgraph.is_one_matrix
    dense: dict[Edge, Operand] = {}
    for operand in subgraph.operands:
        piece = kept.get(operand)
        if isinstance(piece, Outer | Ragged) and is_one_matrix:
            products[operand] = piece
        elif isinstance(piece, Dense):
            first = dense.setdefault(operand[0].source(operand[1]), operand)
            if first != operand:
                total = kept[first].dense(slice(None))
                part = kept.pop(operand).dense(slice(None))
                kept[first] = Dense(total + part.reshape(total.shape))
    if len(products) > 1:
        for operand in products:
            del kept[operand]
        first = next(iter(products))
        kept[first] = _joined(products, flipped=_is_transposed(first))


def _joined(products: dict[Operand, Outer | Ragged], flipped: bool) -> SampleGrads:
    ragged = [piece for piece in products.values() if isinstance(piece, Ragged)]
    if len(ragged) < len(products):
        factors = [_factors(operand, _padded(piece)) for operand, piece in products.items()]
        rows, columns = (torch.cat(side, 1) for side in zip(*factors, strict=True))
        return Outer(rows, columns, flipped)
    factors = [_factors(operand, piece) for operand, piece in products.items()]
    rows, columns = map(torch.cat, zip(*factors, strict=True))
    owners = torch.cat([piece.segments.owners.to(rows.device) for piece in ragged])
    return Ragged(rows, columns, Segments(owners, ragged[0].segments.batch), flipped)


def _padded(piece: SampleGrads) -> Outer:
    outer = piece.padded() if isinstance(piece, Ragged) else piece
    assert isinstance(outer, Outer)
    return outer


def _is_transposed(operand: Operand) -> bool:
    vertex, transposed = operand[0].source(operand[1])[0], False
    while vertex.inputs:
        vertex, transposed = vertex.source(0)[0], transposed ^ (vertex.kind == "T")
    return transposed


def _factors(operand: Operand, piece: Outer | Ragged) -> tuple[Tensor, Tensor]:
    """The factors along the parameter's own rows and columns."""
    swapped = _is_transposed(operand) ^ piece.flipped
    return (piece.columns, piece.rows) if swapped else (piece.rows, piece.columns)


def _tied_matrix(pieces: Pieces) -> Tensor | None:
    """Gram forms for a matrix that is only multiplied by and looked up in, else None."""
    products = {o: each for o, each in pieces.items() if isinstance(each, Outer | Ragged | Logits)}
    lookups = [
        each.lookup() if isinstance(each, Bags) else each
        for operand, each in pieces.items()
        if isinstance(each, Lookup | Bags) and not _is_transposed(operand)
    ]
    if len(products) > 1 or len(products) + len(lookups) < len(pieces):
        return None
    if not lookups:
        return next(iter(products.values())).squared_norms()
    ids = _along_positions([lookup.ids for lookup in lookups])
    grad = _along_positions([lookup.unpadded_grad() for lookup in lookups])
    terms = [Lookup(ids, grad, lookups[0].table_rows, -1, False).squared_norms()]
    for operand, product in products.items():
        for start, block in product.blocks() if isinstance(product, Logits) else [(0, product)]:
            factors = _factors(operand, _padded(block))
            terms += [block.squared_norms(), 2 * _inner_products(*factors, ids - start, grad)]
    return torch.stack(terms).sum(0).clamp(min=0)


def _along_positions(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _inner_products(rows: Tensor, columns: Tensor, ids: Tensor, grad: Tensor) -> Tensor:
    """⟨Σ_s rows_s ⊗ columns_s, Σ_t onehot(id_t) ⊗ grad_t⟩ by sample, for the ids that rows has."""
    batch, length, words = rows.shape
    # TF32 must not touch this product, and most GPUs are slow in float64.
    is_exact = grad.is_cuda and not torch.backends.cuda.matmul.fp32_precision.startswith("tf32")
    dtype = accumulator(grad.dtype) if is_exact else widest(grad.device)
    columns, total = columns.to(dtype), grad.new_zeros(batch, dtype=widest(grad.device))
    step = max(1, CHUNK_ELEMENTS // (batch * length))
    for part_ids, part in zip(ids.split(step, 1), grad.split(step, 1), strict=True):
        inside = part_ids.clamp(0, words - 1)
        looked_up = rows.gather(2, inside[:, None].expand(-1, length, -1))
        dots = torch.bmm(columns, part.to(dtype).mT).mul_((inside == part_ids)[:, None])
        total += (looked_up * dots).sum((1, 2), dtype=total.dtype)
    return total


def _in_chunks(
    vertices: Sequence[Vertex],
    leaves: list[Vertex],
    fast: Pieces,
    general: dict[Operand, Replay],
    batch: int,
    chunk: int,
) -> dict[Vertex, Tensor]:
    """Carry a few samples' gradients at a time from the uses back to the parameters."""
    parameters = [leaf.leaf for leaf in leaves]
    if len(fast) == 1 and not general and len(vertices) == 1:  # the operand is the parameter
        return {leaves[0]: next(iter(fast.values())).squared_norms()}
    norms = [each.new_zeros(batch, dtype=widest(each.device)) for each in parameters]
    fast = {o: each.padded() if isinstance(each, Ragged) else each for o, each in fast.items()}
    replays = set(general.values())
    starts: Sequence[int] = range(0, batch, chunk)
    if not fast:
        starts = (
            torch.stack([each.has_gradient() for each in replays]).any(0).nonzero()[:, 0].tolist()
        )
    for start in starts:
        samples = slice(start, start + chunk)
        stack = (-1,) if chunk > 1 else ()
        grads: dict[Operand, Tensor] = {
            (op, index): piece.dense(samples).reshape(stack + op.input_shape(index))
            for (op, index), piece in fast.items()
        }
        results = {replay: replay(start) for replay in replays}
        for operand, replay in general.items():
            if (grad := results[replay][operand[1]]) is not None:
                grads[operand] = grad
        if not grads:
            continue
        with saved.revisiting([vertex.node for vertex in vertices]):
            found = torch.autograd.grad(
                [op.input_edge(index) for op, index in grads],
                parameters,
                list(grads.values()),
                retain_graph=True,
                allow_unused=True,
                is_grads_batched=chunk > 1,
            )
        for each, grad in zip(norms, found, strict=True):
            if grad is not None:
                dense = grad.to_dense()
                each[samples] = sample_squared_norms([dense if chunk > 1 else dense[None]])
    return dict(zip(leaves, norms, strict=True))
