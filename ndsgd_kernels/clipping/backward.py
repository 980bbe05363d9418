"""One clipped `backward()`, from the graph to the Group's mean in `.grad`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ndsgd_kernels.clipping import distributed
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.forward import Recorder
from ndsgd_kernels.clipping.gradients import BatchGradients
from ndsgd_kernels.clipping.intercept import Request, accumulate
from ndsgd_kernels.clipping.step.state import State


class ClippedBackward:
    def __init__(self, state: State, methods: Sequence[str], batch_dim: int | None) -> None:
        self.state = state
        self.recorder = Recorder(state.registry.model, methods, batch_dim, self)
        # Of the last backward:
        self.norms = torch.empty(0)
        self.factors: dict[str, Tensor] = {}
        self.rules: dict[str, str] = {}

    def claim(self, leaves: list[Tensor]) -> dict[int, str]:
        self.state.registry.refresh()
        names = self.state.registry.names
        return {id(leaf): names[id(leaf)] for leaf in leaves if id(leaf) in names}

    def backward(self, request: Request) -> None:
        state, first_name = self.state, next(iter(request.names.values()))
        state.registry.check()
        state.finish_step()
        state.group.restart_if_zeroed()
        tally, shards = state.group.tally, state.registry.shards
        batch = BatchGradients(request, self.recorder, shards, state.scaler is not None)
        if not batch.has_data:
            self._pass_through(request, tally.last_batch if tally.divisor else 1)
            state.group.remember(request.names.values())
            return
        if any(call.counted_in is tally for call in batch.calls):
            raise ClippingError(
                f"{first_name} already holds the clipped gradients of this forward pass's samples. "
                "Add their losses and call backward once, or zero the gradients first"
            )
        if tally.backwards and state.settings.loss_scale is None:
            raise ClippingError(
                f"a second backward reached {first_name} before a step. To accumulate a Group, "
                "give attach loss_scale (1/k for loss / k, else 1), so that max_grad_norm keeps "
                "its meaning; otherwise zero the gradients first"
            )
        ranks = shards.ranks() if shards else next((c.replicas for c in batch.calls), None)
        if batch.size:
            self._clip(request, batch, ranks)
        elif shards:
            raise ClippingError(f"{first_name} is sharded, so every rank needs a sample or more")
        else:
            self.norms, self.factors = request.loss.new_empty(0), {}
            self._count(0, ranks, request.loss.device)
            self._pass_through(request, 0)
        for call in batch.calls:
            call.counted_in = tally
        # Another rank may have used a parameter that this one did not.
        state.group.remember(
            state.registry.clipped if ranks else request.names.values(), self.norms
        )

    def _clip(
        self, request: Request, batch: BatchGradients, ranks: distributed.Ranks | None
    ) -> None:
        state = self.state
        bounds = state.settings.bounds(state.noise.steps)
        layers = {key: bounds.layer_of(name) for key, name in request.names.items()}
        self._find_factors(batch.squared_norms(layers), bounds, batch.size, request.loss)
        self.rules = batch.rules
        self._count(batch.size, ranks, request.loss.device)
        batch.deliver(self.factors, state.settings.unit(batch.size) / state.group.tally.divisor)

    def _find_factors(
        self, squares: dict[str, Tensor], bounds: Mapping[str, float], batch: int, loss: Tensor
    ) -> None:
        """The norms in true units, and each layer's min(1, C / norm)."""
        unit: float | Tensor = self.state.settings.unit(batch)
        if (scaler := self.state.scaler) is not None:
            unit = unit / scaler.scale(torch.ones((), device=loss.device)).double()
        norms = {layer: each.sqrt() * unit for layer, each in squares.items()}
        # Adding 0 · norm turns an overflow into NaN, where a factor of 0 would hide it.
        self.factors = {
            layer: (bounds[layer] / norm).clamp_(max=1).add_(norm * 0)
            for layer, norm in norms.items()
        }
        first, *others = norms.values()
        total = torch.stack([first, *others]).norm(dim=0) if others else first
        self.norms = total.to(torch.promote_types(loss.dtype, torch.float32))

    def _count(self, batch: int, ranks: distributed.Ranks | None, device: torch.device) -> None:
        """Add the batch to the Group, and rescale what `.grad` already holds to match."""
        state, tally = self.state, self.state.group.tally
        tally.local += batch
        tally.last_batch = batch
        tally.backwards += 1
        if ranks and ranks.syncs:
            total, seed = ranks.total([tally.local, state.noise.seed * ranks.is_first], device)
            tally.shared, tally.local = tally.shared + total, 0
            if seed != state.noise.seed:
                state.noise.restart(seed, state.noise.steps)
        # The ranks' gradients will be averaged, so each divides by its part of the Group.
        processes = ranks.size if ranks else 1
        divisor = state.settings.divisor(tally.shared + tally.local * processes)
        state.group.divide_by(divisor / processes)

    def _pass_through(self, request: Request, batch: int) -> None:
        """A backward with nothing to clip, weighted as the loss of a batch of this size."""
        scale = self.state.settings.unit(batch) / (self.state.group.tally.divisor or 1)
        if request.others:
            accumulate([request.loss], [request.grad], request.others, retain_graph=True)
        leaves = list(request.leaves.values())
        accumulate([request.loss], [request.grad * scale], leaves, request.retain_graph)
