"""Per-sample norms of parameters that are tied, reused, reparametrised or used by unknown ops."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from ndsgd_kernels.clipping import saved
from ndsgd_kernels.clipping.graph import Edge, Vertex
from ndsgd_kernels.clipping.plan import Tangle, Use
from ndsgd_kernels.clipping.rules.embedding import Lookup
from ndsgd_kernels.clipping.rules.general import Replay
from ndsgd_kernels.clipping.sample_grads import Dense, Outer, SampleGrads
from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms

# Elements of per-sample gradient held at once: 16 MB in float32.
CHUNK_ELEMENTS = 1 << 22


def tangle_squares(
    tangle: Tangle, kept: dict[Use, SampleGrads], replays: dict[Use, Replay], batch: int
) -> dict[Vertex, Tensor]:
    """Each sample's squared norm, for each parameter of the tangle."""
    fast = {use: kept[use] for use in tangle.uses if use in kept}
    general = {use: replays[use] for use in tangle.uses if use in replays}
    if not (fast or general):
        return {}
    if not general and tangle.is_one_matrix and (squares := _tied_matrix(fast)) is not None:
        return {tangle.leaves[0]: squares}
    with _without_hooks(tangle.leaves):
        elements = sum(math.prod(shape) for vertex in tangle.vertices for shape in vertex.shapes)
        chunk = min(batch, CHUNK_ELEMENTS // elements)
        if chunk > 1 and not general and not any(vertex.is_python for vertex in tangle.vertices):
            with suppress(RuntimeError):  # vmap lacks some backward ops; the loop has them all
                return _in_chunks(tangle, fast, general, batch, chunk)
        return _in_chunks(tangle, fast, general, batch, 1)


def join_uses(tangle: Tangle, kept: dict[Use, SampleGrads]) -> None:
    """Move a reused tensor's products into one of its uses, and its dense gradients likewise."""
    products: dict[Use, tuple[Tensor, Tensor]] = {}
    is_one_matrix = tangle.is_one_matrix
    dense: dict[Edge, Use] = {}
    for use in tangle.uses:
        piece = kept.get(use)
        if isinstance(piece, Outer) and is_one_matrix:
            products[use] = _factors(use, piece)
            del kept[use]
        elif isinstance(piece, Dense):
            first = dense.setdefault(use[0].source(use[1]), use)
            if first != use:
                total = kept[first].dense(slice(None))
                kept[first] = Dense(total + kept.pop(use).dense(slice(None)).reshape(total.shape))
    if products:
        factors = products.values()
        rows, columns = (_along_positions(list(side)) for side in zip(*factors, strict=True))
        use = next(iter(products))
        kept[use] = Outer(rows, columns, flipped=_is_transposed(use))


def _is_transposed(use: Use) -> bool:
    vertex, transposed = use[0].source(use[1])[0], False
    while vertex.leaf is None:
        vertex, transposed = vertex.source(0)[0], transposed ^ (vertex.kind == "T")
    return transposed


def _factors(use: Use, piece: Outer) -> tuple[Tensor, Tensor]:
    """The factors along the parameter's own rows and columns."""
    swapped = _is_transposed(use) ^ piece.flipped
    return (piece.columns, piece.rows) if swapped else (piece.rows, piece.columns)


def _tied_matrix(pieces: dict[Use, SampleGrads]) -> Tensor | None:
    """Gram forms for a matrix that is only multiplied by and looked up in, else None."""
    products = [Outer(*_factors(u, each)) for u, each in pieces.items() if isinstance(each, Outer)]
    lookups = [x for u, x in pieces.items() if isinstance(x, Lookup) and not _is_transposed(u)]
    if len(products) + len(lookups) < len(pieces):
        return None
    terms = [product.squares() for product in products]  # one at most, after `join_uses`
    if lookups:
        ids = _along_positions([lookup.ids for lookup in lookups])
        grad = _along_positions([lookup.unpadded_grad() for lookup in lookups])
        terms.append(Lookup(ids, grad, lookups[0].table_rows, -1, False).squares())
        terms += [2 * _inner_products(product, ids, grad) for product in products]
    return torch.stack(terms).sum(0).clamp(min=0)


def _along_positions(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _inner_products(product: Outer, ids: Tensor, grad: Tensor) -> Tensor:
    """⟨Σ_s rows_s ⊗ columns_s, Σ_t onehot(id_t) ⊗ grad_t⟩ for each sample."""
    batch, length, _ = product.rows.shape
    columns = product.columns.double()  # which TF32 does not touch
    total = grad.new_zeros(batch, dtype=torch.float64)
    step = max(1, CHUNK_ELEMENTS // (batch * length))
    for part_ids, part in zip(ids.split(step, 1), grad.split(step, 1), strict=True):
        looked_up = product.rows.gather(2, part_ids[:, None].expand(-1, length, -1))
        dots = torch.bmm(columns, part.double().mT)
        total += (looked_up * dots).sum((1, 2))
    return total


def _in_chunks(
    tangle: Tangle, fast: dict[Use, SampleGrads], general: dict[Use, Replay], batch: int, chunk: int
) -> dict[Vertex, Tensor]:
    """Carry a few samples' gradients at a time from the uses back to the parameters."""
    leaves = tangle.leaves
    parameters = [leaf.leaf for leaf in leaves if leaf.leaf is not None]
    squares = {
        leaf: parameter.new_zeros(batch, dtype=torch.float64)
        for leaf, parameter in zip(leaves, parameters, strict=True)
    }
    for start in range(0, batch, chunk):
        samples = slice(start, start + chunk)
        stack = [-1] if chunk > 1 else []
        grads: dict[Use, Tensor] = {
            (op, index): piece.dense(samples).reshape(stack + op.input_shape(index))
            for (op, index), piece in fast.items()
        }
        results = {replay: replay(start) for replay in set(general.values())}
        for use, replay in general.items():
            if (grad := results[replay][use[1]]) is not None:
                grads[use] = grad
        if not grads:
            continue
        with saved.revisiting([vertex.node for vertex in tangle.vertices]):
            found = torch.autograd.grad(
                [op.input_edge(index) for op, index in grads],
                parameters,
                list(grads.values()),
                retain_graph=True,
                allow_unused=True,
                is_grads_batched=chunk > 1,
            )
        for leaf, grad in zip(leaves, found, strict=True):
            if grad is not None:
                dense = grad.to_dense()
                squares[leaf][samples] = sample_squared_norms([dense if chunk > 1 else dense[None]])
    return squares


@contextmanager
def _without_hooks(leaves: list[Vertex]) -> Iterator[None]:
    """A user's gradient hook is to see the clipped gradient, once."""
    tables = [hooks for leaf in leaves if (hooks := getattr(leaf.leaf, "_backward_hooks", None))]
    contents = [dict(hooks) for hooks in tables]
    for hooks in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in zip(tables, contents, strict=True):
            hooks.update(entries)
