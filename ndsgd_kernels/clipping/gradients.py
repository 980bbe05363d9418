"""The per-sample gradients of one backward: whose they are, their norms, and their weighted sum.

This is all that the Group's logic sees of the analysis and the execution.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ndsgd_kernels.clipping.batch import Batch
from ndsgd_kernels.clipping.errors import ClippingError, no_samples
from ndsgd_kernels.clipping.forward import Recorder
from ndsgd_kernels.clipping.intercept import SCALED, Request
from ndsgd_kernels.clipping.ownership.lineage import Lineage
from ndsgd_kernels.clipping.ownership.samples import find_batch, trace_samples
from ndsgd_kernels.clipping.passes import Passes
from ndsgd_kernels.clipping.plan import Plan
from ndsgd_kernels.clipping.shards import Shards
from ndsgd_kernels.clipping.unfused import unfused


class BatchGradients:
    def __init__(
        self, request: Request, recorder: Recorder, shards: Shards, has_scaler: bool
    ) -> None:
        self._request, self._shards, self._has_scaler = request, shards, has_scaler
        name = next(iter(request.names.values()))
        self._declared, recorder.declared = recorder.declared, None
        self._lineage = lineage = Lineage(request.graph, request.names, recorder.call_of)
        products = (vertex for vertex in request.graph[-4:] if vertex.kind == "Mul")
        if not has_scaler and any(SCALED in each.node.metadata for each in products):
            raise ClippingError(
                f"a GradScaler scaled the gradient of {name}, which would move max_grad_norm. "
                "Pass it to attach as scaler"
            )
        self.has_data = lineage.has_data[request.graph[-1]]  # False for a penalty on its own
        if not self.has_data and lineage.uses_a_result:
            raise no_samples(name, None)
        self.calls = lineage.calls  # the forward calls that the loss rests on
        self._batch = find_batch(lineage, self._declared) if self.has_data else Batch(0)
        self.size = self._batch.size
        self.rules: dict[str, str] = {}

    def squared_norms(self, layers: Mapping[int, str]) -> dict[str, Tensor]:
        """[B] for each layer, of the gradient as the loss scales it.

        `layers` gives the layer of each parameter, by id.
        """
        request, shards, lineage = self._request, self._shards, self._lineage
        declared, root = self._declared is not None, request.graph[-1]
        with unfused(), torch._C._DisableAutocast():
            trace = shards.with_weights(lambda: trace_samples(lineage, root, self._batch, declared))
            plan = Plan(trace)
            if not self._has_scaler and (name := plan.autocast_to_float16()):
                raise ClippingError(
                    f"{name} is used under float16 autocast, where the loss is scaled by a factor "
                    "that changes. Pass the GradScaler to attach as scaler"
                )
            # FSDP frees each layer's gradient as it goes, which takes an ordinary backward.
            self._passes = Passes(request, plan, dict(layers), two_pass=bool(shards))
            with shards.without_exchange():
                self._passes.measure()
            self.rules = plan.rules()
            return shards.with_weights(self._passes.squares)

    def deliver(self, factors: dict[str, Tensor], scale: float) -> None:
        """Add scale · (Σᵢ factors[layer][i] · gᵢ + the penalties' gradient) to `.grad`."""
        with unfused(), torch._C._DisableAutocast():
            self._passes.deliver(factors, scale)
