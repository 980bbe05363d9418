"""The backward passes of a clipped step: one that finds the norms, and one that fills `.grad`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ndsgd_kernels.clipping._torch import nodes
from ndsgd_kernels.clipping._torch.engine import accumulate
from ndsgd_kernels.clipping.analysis.graph import Operand, Vertex, is_leaf
from ndsgd_kernels.clipping.analysis.layout import NOBODY, Layout
from ndsgd_kernels.clipping.analysis.loss import BoundaryEdge
from ndsgd_kernels.clipping.analysis.use import ParameterUse
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.execution.rules.general import Replay
from ndsgd_kernels.clipping.execution.sample_grads import Dense, Outer, SampleGrads, oriented
from ndsgd_kernels.clipping.execution.schedule import Layer, Schedule
from ndsgd_kernels.clipping.execution.shared import join_uses, shared_norms
from ndsgd_kernels.clipping.execution.streams import Streams
from ndsgd_kernels.clipping.request import Request
from ndsgd_kernels.common.precision import accumulator, widest
from ndsgd_kernels.ops.outer_squared_norms import grouped_squared_norms
from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.ops.weighted_sum import weighted_sum
from ndsgd_kernels.ops.weighted_weight_grad import grouped_weight_grads

Grads = tuple[Tensor | None, ...]
Launch = tuple[type, Layer, torch.device, torch.dtype]

# A call holds its layers' factors until it returns, beside their gradients.
LAYERS_AT_ONCE = 16
# Copying a gradient this small costs less than the extra node that lets autograd adopt it.
MOST_COPIED_ELEMENTS = 1 << 14


class SamplesMix(Exception):
    """Attention that the plan took to stay within each document does not."""


class Passes:
    def __init__(self, request: Request, schedule: Schedule, two_pass: bool) -> None:
        self._request, self._schedule, self._plan = request, schedule, schedule.plan
        # The first pass would run a penalty's nodes for the unclipped leaves, and free them.
        two_pass |= bool(request.others and self._plan.trace.loss.penalties)
        self.two_pass = two_pass or schedule.two_pass
        self._kept: dict[Operand, SampleGrads] = {}
        self._members: dict[Operand, list[Operand]] = {}  # of a stack, by its first
        self._waiting: list[Operand] = []  # kept, for one launch to measure them all
        self._replays: dict[Operand, Replay] = {}
        self._received: dict[Vertex, Grads] = {}
        self._norms: dict[Layer, list[Tensor]] = defaultdict(list)
        self._strays: list[tuple[Vertex, Tensor]] = []  # whether rows of nobody's got a gradient
        self._streams = Streams(request.loss.device)

    def measure(self) -> None:
        """Run the backward without the weight gradients, and apply the rules on the way."""
        plan, request, schedule = self._plan, self._request, self._schedule
        mixes: list[Tensor] = []
        receivers = [op for stack in schedule.stacks for op in stack.ops]
        receivers += {op for op, _ in plan.trace.loss.penalties}
        prehooks: list[tuple[Vertex, Callable[[Grads], None]]] = [
            *((use.op, partial(self._apply_rule, use, rule)) for use, rule in schedule.single_uses),
            *((op, partial(self._keep_for_replay, op)) for op in plan.replayed),
            *((op, partial(self._received.__setitem__, op)) for op in receivers),
            *((op, partial(_append, mixes, check)) for op, check in plan.trace.deferred_checks),
        ]
        joined = [stack.read_saved() for stack in schedule.stacks]
        ends = [GradientEdge(op.node, 0) for op, _ in prehooks]
        ends += [edge.op.input_edge(edge.index) for edge in plan.shared_boundary]
        handles = [op.node.register_prehook(self._streams.noting(hook)) for op, hook in prehooks]
        with ExitStack() as stack:
            stack.callback(_remove, handles)
            for edge in plan.shared_boundary:
                handles.append(edge.op.node.register_hook(partial(self._keep_boundary, edge)))
            for use, rule in schedule.single_uses:
                if hasattr(rule, "SKIPS_ITS_OWN_GRADIENT"):
                    stack.enter_context(nodes.skipping(use.op.node, use.inputs))
            keep = request.retain_graph or self.two_pass or bool(plan.trace.deferred_checks)
            accumulate([request.loss], [request.grad], [*ends, *request.others], keep)
        self._streams.wait()
        if mixes and _any(mixes):
            raise SamplesMix
        self._refuse_strays()
        for each, tensors in zip(schedule.stacks, joined, strict=True):
            grads = [self._received.pop(op, (None,))[0] for op in each.ops]
            for index, piece in each.sample_grads(tensors, grads).items():
                self._members[each.operands[index][0]] = each.operands[index]
                self._take(each.operands[index][0], piece)
        for subgraph in plan.subgraphs:
            join_uses(subgraph, self._kept)

    def squared_norms(self) -> dict[Layer, Tensor]:
        """[B] for each layer."""
        plan, leaf_layers = self._plan, self._schedule.leaf_layers
        parts = {layer: list(self._norms[layer]) for layer in sorted(set(leaf_layers.values()))}
        for (form, layer, *_), pieces in self._alike(self._waiting).items():
            if form is Dense:
                parts[layer].append(sample_squared_norms([each.grads for each in pieces.values()]))
            else:
                parts[layer].append(grouped_squared_norms(*_factors(pieces.values())))
        for subgraph in plan.subgraphs:
            for leaf, norms in shared_norms(
                subgraph, self._kept, self._replays, plan.batch
            ).items():
                parts[leaf_layers[leaf]].append(norms)
        return {layer: self._add_up(each) for layer, each in parts.items()}

    def samples_replayed(self) -> int:
        """How many samples the general rule takes one by one."""
        active = [replay.has_gradient() for replay in set(self._replays.values())]
        return int(torch.stack(active).any(0).sum()) if active else 0

    def deliver(self, factors: dict[Layer, Tensor], scale: float | Tensor) -> None:
        """Add scale · (Σ factor[i] · gradient i + the penalties' gradient) to each `.grad`."""
        if self.two_pass:
            scales = self._plan.trace.loss.scales
            self._kept = {
                operand: each for operand, each in self._kept.items() if operand[0] in scales
            }
            self._replays.clear()
            passes: dict[int, list[Layer]] = defaultdict(list)
            for layer, each in factors.items():
                passes[id(each)].append(layer)
            for position, layers in enumerate(passes.values(), start=1):
                self._backward_again(layers, factors[layers[0]], scale, position == len(passes))
        else:
            self._backward_from_uses(factors, scale)
        self._streams.release()

    def _apply_rule(self, use: ParameterUse, rule: Any, grads: Grads) -> None:
        if (grad := grads[0]) is None:
            return
        if grad.is_nested:
            use, grad = use.on_values(grad), grad.values()
        if use.has_gaps and use.segments is not None:
            rows = grad.flatten(use.axis, use.last)
            self._note_strays(
                use.op, rows.index_select(use.axis, use.segments.gaps.to(grad.device))
            )
        for index, piece in rule.sample_grads(use, grad).items():
            if (use.op, index) in self._plan.direct:
                self._take((use.op, index), piece)
            else:
                self._kept[use.op, index] = piece

    def _take(self, operand: Operand, piece: SampleGrads) -> None:
        """Measure a parameter's own gradients, now or with others, and keep them if need be."""
        if not self.two_pass or operand[0] in self._plan.trace.loss.scales:
            piece = self._kept[operand] = piece.compact()
            # On a CPU the factors are still in the cache; on a GPU the launches are what costs.
            is_small = type(piece) is Dense and piece.known_norms is None
            if is_small or (type(piece) is Outer and not piece.rows.is_cpu):
                self._waiting.append(operand)
                return
        self._norms[self._schedule.layers[operand]].append(piece.squared_norms())

    def _keep_for_replay(self, op: Vertex, grads: Grads) -> None:
        replay = self._replay(op, op.run, grads, self._plan.trace.layouts[op])
        self._replays |= {(op, index): replay for index in self._plan.replayed[op]}

    def _keep_boundary(self, edge: BoundaryEdge, grads: Grads, _: Grads) -> None:
        layouts = {edge.index: edge.layout}
        self._replays[edge.op, edge.index] = self._replay(edge.op, list, grads, layouts)

    def _replay(
        self, op: Vertex, backward: Any, grads: Grads, layouts: dict[int, Layout]
    ) -> Replay:
        for output, layout in layouts.items():
            if layout.has_gaps and (grad := grads[output]) is not None:
                owners = layout.owner_map(tuple(grad.shape)).to(grad.device)
                self._note_strays(op, grad * (owners == NOBODY))
        return Replay(backward, grads, layouts, self._plan.batch)

    def _note_strays(self, op: Vertex, grad: Tensor) -> None:
        # An overflow is the scaler's to find, and may well reach the padding.
        self._strays.append((op, grad.nan_to_num(0, 0, 0).any()))

    def _refuse_strays(self) -> None:
        if self._strays and _any([flag for _, flag in self._strays]):
            op = next(op for op, flag in self._strays if flag)
            raise ClippingError(
                f"{self._plan.trace.dependence.parameter_behind(op)} gets a gradient from rows "
                "that belong to no sample: padding whose owner is -1, or rows of an input that was "
                "not declared. Mask them out of the loss, or say whose they are with "
                "clipper.declare_batch(x, owners=ids)"
            )

    def _add_up(self, parts: list[Tensor]) -> Tensor:
        loss = self._request.loss
        if not parts:
            return loss.new_zeros(self._plan.batch, dtype=widest(loss.device))
        return torch.stack([part.to(loss.device) for part in parts]).sum(0)

    def _alike(self, operands: Iterable[Operand]) -> dict[Launch, dict[Operand, Any]]:
        """The dense and the factored gradients among these, in sets that one call can take."""
        sets: dict[Launch, dict[Operand, Any]] = defaultdict(dict)
        for operand in operands:
            if isinstance(piece := self._kept[operand], Dense | Outer):
                like = piece.grads if isinstance(piece, Dense) else piece.rows
                key = type(piece), self._schedule.layers[operand], like.device, like.dtype
                sets[key][operand] = piece
        return sets

    def _backward_from_uses(self, factors: dict[Layer, Tensor], scale: float | Tensor) -> None:
        idle = self._idle_parameters()
        totals = self._weighted_sums(factors, scale)
        roots: list[Tensor | GradientEdge] = []
        grads: list[Tensor] = []
        for op, index in self._plan.trace.loss.penalties:
            if op in self._received and (penalty := op.run(self._received[op])[index]) is not None:
                totals[op, index] = penalty * scale
        for first, total in totals.items():
            members, shape = self._members.get(first, [first]), first[0].input_shape(first[1])
            total = total if total.is_sparse else total.reshape(len(members), *shape)
            if total.numel() <= MOST_COPIED_ELEMENTS * len(members) or total.is_sparse:
                if self._schedule.transposed.issuperset(members):
                    total, members = total.mT, [(op.source(index)[0], 0) for op, index in members]
                roots += [op.input_edge(index) for op, index in members]
            else:
                roots += [_adopting(*member) for member in members]
            grads += [total] if total.is_sparse else total.unbind()
        zeros = [torch.zeros_like(parameter) for parameter in idle]
        parameters = list(self._request.leaves.values())
        accumulate([*roots, *idle], [*grads, *zeros], parameters, self._request.retain_graph)

    def _weighted_sums(
        self, factors: dict[Layer, Tensor], scale: float | Tensor
    ) -> dict[Operand, Tensor]:
        """Each kept gradient is dropped as soon as its sum is formed."""
        cache: dict[Any, Tensor] = {}

        def weights(layer: Layer, device: torch.device, dtype: torch.dtype) -> Tensor:
            if (key := (layer, device, accumulator(dtype))) not in cache:
                cache[key] = (factors[layer] * scale).to(device, key[2])
            return cache[key]

        totals: dict[Operand, Tensor] = {}
        sets = self._alike(self._kept)
        for key in sorted(sets, key=lambda key: key[0] is not Dense):
            form, pieces = key[0], sets.pop(key)
            count = len(pieces) if form is Dense else 1 if key[2].type == "cpu" else LAYERS_AT_ONCE
            while pieces:
                some = dict(pieces.popitem() for _ in range(min(count, len(pieces))))
                if form is Dense:
                    sums = weighted_sum([each.grads for each in some.values()], weights(*key[1:]))
                else:
                    sums = grouped_weight_grads(*_factors(some.values()), weights(*key[1:]))
                for operand, total in zip(some, sums, strict=True):
                    totals[operand] = oriented(self._kept.pop(operand), total)  # type: ignore[arg-type]
                del some
        while self._kept:
            operand, piece = self._kept.popitem()
            node = operand[0].node
            like = nodes.output_device(node), nodes.output_dtype(node)
            totals[operand] = piece.weighted(weights(self._schedule.layers[operand], *like))
        return totals

    def _idle_parameters(self) -> list[Tensor]:
        """Those that no sample reached, such as an unchosen expert's. DDP waits for their zeros."""
        plan, reached = self._plan, set(self._kept).union(*self._members.values())
        served = {leaf for operand, leaf in plan.direct.items() if operand in reached}
        for subgraph in plan.subgraphs:
            if not reached.isdisjoint(subgraph.operands):
                served.update(subgraph.leaves)
        return [leaf.leaf for leaf in plan.names if leaf not in served]

    def _backward_again(
        self, layers: list[Layer], factors: Tensor, scale: float | Tensor, is_last: bool
    ) -> None:
        def reweight(edge: BoundaryEdge, grads: Grads, _: Grads) -> Grads | None:
            if (grad := grads[edge.index]) is None:
                return None
            weights = factors.to(grad.device, accumulator(grad.dtype))
            if grad.is_nested:
                return _with(grads, edge.index, grad * weights.view(-1, *[1] * (grad.ndim - 1)))
            return _with(grads, edge.index, grad * edge.layout.spread(weights, tuple(grad.shape)))

        def replace_sum(operand: Operand, grads: Grads, _: Grads) -> Grads | None:
            if (grad := grads[operand[1]]) is None:
                return None
            weights = (factors * scale).to(grad.device, accumulator(grad.dtype))
            return _with(grads, operand[1], self._kept[operand].weighted(weights).view(grad.shape))

        request, leaf_layers = self._request, self._schedule.leaf_layers
        boundary = self._plan.trace.loss.boundary
        handles = [edge.op.node.register_hook(partial(reweight, edge)) for edge in boundary]
        handles += [each[0].node.register_hook(partial(replace_sum, each)) for each in self._kept]
        parameters = [leaf.leaf for leaf, layer in leaf_layers.items() if layer in layers]
        try:
            grad = (request.grad * scale).to(request.grad.dtype)
            accumulate([request.loss], [grad], parameters, request.retain_graph or not is_last)
        finally:
            _remove(handles)


def _adopting(op: Vertex, index: int) -> Tensor | GradientEdge:
    """Autograd copies a gradient that we still hold, but adopts a view that a node makes."""
    source = op.source(index)[0]
    if not is_leaf(source):
        return op.input_edge(index)
    with torch.enable_grad():
        return source.leaf.view_as(source.leaf)


def _with(grads: Grads, index: int, grad: Tensor) -> Grads:
    return (*grads[:index], grad.to(grads[index].dtype), *grads[index + 1 :])  # type: ignore[union-attr]


def _factors(pieces: Iterable[Outer]) -> tuple[list[Tensor], list[Tensor]]:
    listed = list(pieces)
    return [each.rows for each in listed], [each.columns for each in listed]


def _append(flags: list[Tensor], check: Callable[[], Tensor], _: Grads) -> None:
    flags.append(check())


def _any(flags: list[Tensor]) -> bool:
    return bool(torch.stack([flag.to(flags[0].device) for flag in flags]).any())


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()
