"""The per-sample gradients of one backward: whose they are, their norms, and their weighted sum.

This is all that the Group's logic sees of the analysis and the execution.
"""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.autograd.graph import GradientEdge

from ndsgd_kernels.clipping._torch import engine
from ndsgd_kernels.clipping._torch.eager import unfused
from ndsgd_kernels.clipping._torch.nodes import Node
from ndsgd_kernels.clipping._torch.shards import Shards
from ndsgd_kernels.clipping.analysis.graph import Graph, signature_of
from ndsgd_kernels.clipping.analysis.plan import Analysis, analyse
from ndsgd_kernels.clipping.analysis.samples import CallInputs, Samples, Source, declared_sources
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.execution.passes import Passes, SamplesMix
from ndsgd_kernels.clipping.execution.rules import FAST_RULES
from ndsgd_kernels.clipping.execution.schedule import Layer, Schedule
from ndsgd_kernels.clipping.recording.calls import Call, Recorder
from ndsgd_kernels.clipping.request import Request

# The general rule is reported when it is likely to take this many plain steps' time.
SLOW_STEP = 10


@dataclass
class _Known:
    """What the steps with one graph share."""

    analysis: Analysis
    schedules: dict[Hashable, Schedule] = field(default_factory=dict)


class BatchGradients:
    def __init__(
        self, request: Request, recorder: Recorder, shards: Shards, has_scaler: bool
    ) -> None:
        self._request, self._recorder, self._shards = request, recorder, shards
        self.calls: list[Call] = []  # the forward calls that the loss rests on
        self.rules: dict[str, str] = {}
        snapshot = request.snapshot
        self._samples = self._find_samples()
        if not has_scaler and any(marks.is_scaled for marks in snapshot.marks.values()):
            raise ClippingError(
                f"a GradScaler scaled the gradient of {next(iter(request.names.values()))}, which "
                "would move max_grad_norm. Pass it to attach as scaler"
            )
        names = tuple([request.names.get(id(leaf)) for leaf in snapshot.leaves.values()])
        self._signature = signature_of(snapshot), names, self._samples
        known = recorder.plans.take(self._signature, snapshot.nodes)
        self._known: _Known = shards.with_weights(lambda: known or self._analyse(True))
        analysis = self._known.analysis
        self.has_data = analysis.has_data  # False for a penalty on its own
        self.size = analysis.plan.batch if analysis.plan else 0
        if analysis.plan is None:
            # The other ranks' pass for the norms exchanges statistics, with this rank too.
            if ends := [GradientEdge(op.node, 0) for op in analysis.collectives]:
                engine.accumulate([request.loss], [request.grad], ends, retain_graph=True)
            self._finish()
        elif not has_scaler and (name := analysis.plan.cast_to_float16):
            raise ClippingError(
                f"{name} is used under float16 autocast, where the loss is scaled by a factor "
                "that changes. Pass the GradScaler to attach as scaler"
            )

    def squared_norms(self, layers: Mapping[int, Layer]) -> dict[Layer, Tensor]:
        """[B] for each layer, of the gradient as the loss scales it.

        `layers` gives the layer of each parameter, by id.
        """
        with unfused(), engine.without_autocast():
            try:
                self._measure(layers)
            except SamplesMix:
                self._known, self._request.others = self._analyse(False), []
                self._measure(layers)
            return self._shards.with_weights(self._passes.squared_norms)

    def deliver(self, factors: dict[Layer, Tensor], scale: float | Tensor) -> None:
        """Add scale · (Σᵢ factors[layer][i] · gᵢ + the penalties' gradient) to `.grad`."""
        with unfused(), engine.without_autocast():
            self._passes.deliver(factors, scale)
        self._finish()

    def sum_by_sample(self, node: Node, output: int, values: Tensor) -> Tensor | None:
        """[B] from values in the shape of a node's output, or None if the samples do not own it."""
        graph, plan = self._known.analysis.graph, self._known.analysis.plan
        if node is None or plan is None:
            return None
        vertex = graph.vertices[self._request.snapshot.place_of(node)]
        layout = plan.trace.ownership.of(vertex, output)
        fits = values.shape == vertex.shapes[output]
        return layout.sum(values, plan.batch) if layout and fits else None

    def _find_samples(self) -> Samples:
        snapshot, recorder = self._request.snapshot, self._recorder
        declarations, own = recorder.take_declarations(), id(recorder)
        marked = [item for item in snapshot.marks.items() if item[0] < snapshot.reached]
        calls = {call: None for _, marks in marked for call in marks.calls if call.recorder == own}
        self.calls = list(calls)
        inputs = [given for call in calls for given in call.inputs]
        declared = declared_sources(declarations.inputs, inputs, snapshot)
        return Samples(
            tuple(
                CallInputs(tuple(Source.of(each, snapshot) for each in call.inputs), call.listed)
                for call in calls
            ),
            tuple((place, n) for place, marks in marked for c, n in marks.returned if c in calls),
            declared,
            declarations.count,
            recorder.batch_dim,
        )

    def _analyse(self, defers_checks: bool) -> _Known:
        graph = Graph(self._request.snapshot)
        with unfused(), engine.without_autocast():
            names = self._request.names
            return _Known(analyse(graph, names, self._samples, FAST_RULES, defers_checks))

    def _measure(self, layers: Mapping[int, Layer]) -> None:
        known, plan = self._known, self._known.analysis.plan
        assert plan is not None
        key = tuple(layers.values())
        if is_new := key not in known.schedules:
            known.schedules = {key: Schedule(plan, dict(layers), self._spare_elements())}
        schedule = known.schedules[key]
        # FSDP frees each layer's gradient as it goes, which takes an ordinary backward.
        self._passes = Passes(self._request, schedule, two_pass=bool(self._shards))
        with self._shards.without_exchange():
            self._passes.measure()
        self.rules = schedule.rules
        if is_new and not self._recorder.has_warned and (cost := schedule.general_cost()):
            self._warn_if_slow(cost[0] * self._passes.samples_replayed(), plan.names[cost[1]])

    def _spare_elements(self) -> int:
        """What a step may keep between its passes: a little of what it holds anyway."""
        plan = self._known.analysis.plan
        parameters = self._recorder.model.parameters() if plan and plan.is_checkpointed else ()
        return int(sum(each.numel() * (0.6 if each.requires_grad else 0.3) for each in parameters))

    def _warn_if_slow(self, steps: float, name: str) -> None:
        if steps >= SLOW_STEP:
            self._recorder.has_warned = True
            warnings.warn(
                f"{name} takes the general rule, one backward for each sample, so a step may take "
                f"about {steps:.0f} times a plain one: {self.rules[name]}. To avoid it, list the "
                "parameters that clipper.report() calls general in exclude, or make the samples "
                "independent; for the nodes of one graph, train on sampled subgraphs, one for each",
                stacklevel=2,
            )

    def _finish(self) -> None:
        self._recorder.plans.put(self._signature, self._known.analysis.graph, self._known)
