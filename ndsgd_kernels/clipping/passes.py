"""The backward passes of a clipped step: one that finds the norms, and one that fills `.grad`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ndsgd_kernels.clipping.graph import Vertex
from ndsgd_kernels.clipping.intercept import Request, accumulate
from ndsgd_kernels.clipping.ownership.head import Cut
from ndsgd_kernels.clipping.plan import Plan, Use
from ndsgd_kernels.clipping.rules.general import Replay
from ndsgd_kernels.clipping.rules.site import Site
from ndsgd_kernels.clipping.sample_grads import Dense, SampleGrads, oriented
from ndsgd_kernels.clipping.tangles import join_uses, tangle_squares
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.ops.weighted_sum import weighted_sum

Grads = tuple[Tensor | None, ...]
Layer = str  # the parameters that share a bound: "" for all of them, or a key of max_grad_norm
Launch = tuple[Layer, torch.device, torch.dtype]


class Passes:
    def __init__(
        self, request: Request, plan: Plan, layers: dict[int, Layer], two_pass: bool
    ) -> None:
        """`layers` has each clipped parameter's layer, by the parameter's id."""
        self._request, self._plan, self._leaf_layers = request, plan, layers
        self._layers = {use: self._layer_of(leaf) for use, leaf in plan.direct.items()}
        for tangle in plan.tangles:
            layer, *others = set(map(self._layer_of, tangle.leaves))
            self._layers |= dict.fromkeys(tangle.uses, layer)
            two_pass |= bool(others)
        # The first pass would run a penalty's nodes for the unclipped leaves, and free them.
        two_pass |= bool(request.others and plan.trace.head.penalties)
        self.two_pass = two_pass or plan.needs_second_pass
        self._kept: dict[Use, SampleGrads] = {}
        self._replays: dict[Use, Replay] = {}
        self._penalty_grads: dict[Vertex, Grads] = {}
        self._squares: dict[Layer, list[Tensor]] = defaultdict(list)

    def measure(self) -> None:
        """Run the backward without the weight gradients, and apply the rules on the way."""
        plan, request = self._plan, self._request
        prehooks: list[tuple[Vertex, Callable[[Grads], None]]] = [
            *((site.vertex, partial(self._apply_rule, site, rule)) for site, rule in plan.sites),
            *((op, partial(self._keep_for_replay, op)) for op in plan.replayed),
            *(
                (op, partial(self._penalty_grads.__setitem__, op))
                for op, _ in plan.trace.head.penalties
            ),
        ]
        ends = [GradientEdge(vertex.node, 0) for vertex, _ in prehooks]
        with ExitStack() as stack:
            for vertex, hook in prehooks:
                stack.enter_context(vertex.node.register_prehook(hook))
            for cut in plan.shared_cuts:
                stack.enter_context(cut.vertex.node.register_hook(partial(self._keep_cut, cut)))
                ends.append(cut.vertex.input_edge(cut.index))
            keep = request.retain_graph or self.two_pass
            accumulate([request.loss], [request.grad], [*ends, *request.others], keep)
        for tangle in plan.tangles:
            join_uses(tangle, self._kept)

    def squares(self) -> dict[Layer, Tensor]:
        """Each sample's squared norm, in each layer."""
        plan, batch = self._plan, self._plan.trace.hypothesis.batch
        layers = sorted(set(self._leaf_layers.values()))
        parts = {layer: list(self._squares[layer]) for layer in layers}
        direct = [use for use in self._kept if use in plan.direct and _is_batched(self._kept[use])]
        for (layer, *_), dense in self._alike(direct).items():
            parts[layer].append(sample_squared_norms([piece.grads for piece in dense.values()]))
        for tangle in plan.tangles:
            for leaf, squares in tangle_squares(tangle, self._kept, self._replays, batch).items():
                parts[self._layer_of(leaf)].append(squares)
        return {layer: self._add_up(each) for layer, each in parts.items()}

    def deliver(self, factors: dict[Layer, Tensor], scale: float) -> None:
        """Add scale · (Σ factor[i] · gradient i + the penalties' gradient) to each `.grad`."""
        if self.two_pass:
            self._kept.clear()
            self._replays.clear()
            for position, (layer, each) in enumerate(factors.items(), start=1):
                self._backward_again(layer, each, scale, last=position == len(factors))
        else:
            self._backward_from_uses(factors, scale)

    def _apply_rule(self, site: Site, rule: ModuleType, grads: Grads) -> None:
        if grads[0] is None:
            return
        for index, piece in rule.sample_grads(site, grads[0]).items():
            use = site.vertex, index
            if use not in self._plan.direct:
                self._kept[use] = piece
                continue
            if not self.two_pass:
                piece = self._kept[use] = piece.compact()
            if self.two_pass or not _is_batched(piece):
                self._squares[self._layers[use]].append(piece.squares())

    def _keep_for_replay(self, op: Vertex, grads: Grads) -> None:
        trace = self._plan.trace
        replay = Replay(op.run, grads, trace.layouts[op], trace.hypothesis.batch)
        self._replays |= {(op, index): replay for index in self._plan.replayed[op]}

    def _keep_cut(self, cut: Cut, grads: Grads, _: Grads) -> None:
        batch = self._plan.trace.hypothesis.batch
        self._replays[cut.vertex, cut.index] = Replay(list, grads, {cut.index: cut.layout}, batch)

    def _add_up(self, parts: list[Tensor]) -> Tensor:
        loss = self._request.loss
        if not parts:
            return loss.new_zeros(self._plan.trace.hypothesis.batch, dtype=torch.float64)
        return torch.stack([part.to(loss.device) for part in parts]).sum(0)

    def _alike(self, uses: Iterable[Use]) -> dict[Launch, dict[Use, Dense]]:
        """The dense gradients among these, in sets that one launch can take."""
        sets: dict[Launch, dict[Use, Dense]] = defaultdict(dict)
        for use in uses:
            if isinstance(piece := self._kept[use], Dense):
                sets[self._layers[use], piece.grads.device, piece.grads.dtype][use] = piece
        return sets

    def _backward_from_uses(self, factors: dict[Layer, Tensor], scale: float) -> None:
        cache: dict[Launch, Tensor] = {}

        def weights(layer: Layer, device: torch.device, dtype: torch.dtype) -> Tensor:
            if (key := (layer, device, accumulator(dtype))) not in cache:
                cache[key] = (factors[layer] * scale).to(device, key[2])
            return cache[key]

        totals: dict[Use, Tensor] = {}
        idle = self._idle_parameters()
        sets = self._alike(self._kept)
        while sets:
            key, dense = sets.popitem()
            sums = weighted_sum([piece.grads for piece in dense.values()], weights(*key))
            for use, total in zip(dense, sums, strict=True):
                totals[use] = oriented(dense[use], total)
                del self._kept[use]
            del dense
        while self._kept:
            use, piece = self._kept.popitem()
            like = use[0].node._input_metadata[0]
            totals[use] = piece.weighted(weights(self._layers[use], like.device, like.dtype))
        for op, index in self._plan.trace.head.penalties:
            if (penalty := op.run(self._penalty_grads[op])[index]) is not None:
                totals[op, index] = penalty * scale
        grads = [_shaped(total, op.input_shape(index)) for (op, index), total in totals.items()]
        with torch.enable_grad():
            roots = [_root(*use, grad) for use, grad in zip(totals, grads, strict=True)]
        zeros = [torch.zeros_like(parameter) for parameter in idle]
        keep = self._request.retain_graph
        accumulate([*roots, *idle], [*grads, *zeros], self._parameters(None), keep)

    def _idle_parameters(self) -> list[Tensor]:
        """Those that no sample reached, such as an unchosen expert's. DDP waits for their zeros."""
        plan, kept = self._plan, self._kept
        served = {id(leaf.leaf) for use, leaf in plan.direct.items() if use in kept}
        for tangle in plan.tangles:
            if any(use in kept for use in tangle.uses):
                served.update(id(leaf.leaf) for leaf in tangle.leaves)
        return [leaf for key, leaf in self._request.leaves.items() if key not in served]

    def _backward_again(self, layer: Layer, factors: Tensor, scale: float, last: bool) -> None:
        def reweight(cut: Cut, grads: Grads, _: Grads) -> Grads | None:
            if (grad := grads[cut.index]) is None:
                return None
            weights = factors.to(grad.device, accumulator(grad.dtype))
            grad = (grad * cut.layout.spread(weights, list(grad.shape))).to(grad.dtype)
            return (*grads[: cut.index], grad, *grads[cut.index + 1 :])

        request = self._request
        with ExitStack() as stack:
            for cut in self._plan.trace.head.cuts:
                stack.enter_context(cut.vertex.node.register_hook(partial(reweight, cut)))
            keep = request.retain_graph or not last
            accumulate([request.loss], [request.grad * scale], self._parameters(layer), keep)

    def _layer_of(self, leaf: Vertex) -> Layer:
        return self._leaf_layers[id(leaf.leaf)]

    def _parameters(self, layer: Layer | None) -> list[Tensor]:
        leaves = self._request.leaves.items()
        return [leaf for key, leaf in leaves if layer in (None, self._leaf_layers[key])]


def _is_batched(piece: SampleGrads) -> bool:
    """Small dense gradients wait, so that one launch measures them all."""
    return isinstance(piece, Dense) and piece.known_squares is None


def _shaped(grad: Tensor, shape: list[int]) -> Tensor:
    return grad if list(grad.shape) == shape else grad.reshape(shape)


def _root(op: Vertex, index: int, grad: Tensor) -> Tensor | GradientEdge:
    # Autograd copies a gradient that we still hold, but adopts the fresh view that a node makes.
    parameter = op.source(index)[0].leaf
    if parameter is None or grad.is_sparse:
        return op.input_edge(index)
    return parameter.view_as(parameter)
