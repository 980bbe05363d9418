"""One clipped `backward()`, from the graph to the Group's mean in `.grad`."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch.engine import accumulate
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.gradients import BatchGradients
from ndsgd_kernels.clipping.recording.calls import Recorder
from ndsgd_kernels.clipping.request import Request
from ndsgd_kernels.clipping.step import loss_graph, scalars
from ndsgd_kernels.clipping.step.group import Group
from ndsgd_kernels.clipping.step.scalars import Scalar, is_known, or_one
from ndsgd_kernels.clipping.step.state import State
from ndsgd_kernels.clipping.step.stepping import refuse_master_copies
from ndsgd_kernels.clipping.step.tuner import WARM_UP
from ndsgd_kernels.clipping.step.weighing import Weighing, layers_of, weigh
from ndsgd_kernels.common.precision import accumulator, widest


class ClippedBackward:
    def __init__(self, state: State, methods: Sequence[str], batch_dim: int | None) -> None:
        self.state = state
        self.recorder = Recorder(state.registry.model, methods, batch_dim, self)
        # Of the last backward:
        self.last = Weighing(torch.empty(0))
        self.rules: dict[str, str] = {}

    def claim(self, leaves: list[Tensor]) -> dict[int, str]:
        self.state.registry.refresh()
        names = self.state.registry.names
        return {key: names[key] for key in map(id, leaves) if key in names}

    def backward(self, request: Request) -> None:
        self.state.is_in_backward = True
        try:
            self._backward(request)
        finally:
            self.state.is_in_backward = False

    def _backward(self, request: Request) -> None:
        state, name = self.state, next(iter(request.names.values()))
        state.registry.check()
        state.finish_step()
        shards = state.registry.shards
        batch = BatchGradients(request, self.recorder, shards, state.scaler is not None)
        group = self._open_group(batch, name)
        if not batch.has_data:
            self._pass_through(request, 1 if is_known(group.divisor, 0) else group.last_batch)
            group.remember(request.names.values())
            return
        group.ranks = shards.ranks() if shards else next((c.replicas for c in batch.calls), None)
        if shards and not batch.size:
            raise ClippingError(f"{name} is sharded, so every rank needs a sample or more")
        self._weigh(request, batch)
        self._count(batch.size, request.loss.device)
        if batch.size:
            batch.deliver(self.last.weights, self._scale(batch.size))
        else:
            self._pass_through(request, 0)
        for call in batch.calls:
            call.counted_in = group.token
        group.norms.append(self.last.norms)
        # Another rank may have used a parameter that this one did not.
        group.remember(state.registry.clipped if group.ranks else request.names.values())

    def _open_group(self, batch: BatchGradients, name: str) -> Group:
        """The Group that this batch belongs to: the one in `.grad`, or a new one."""
        state, group, settings = self.state, self.state.group, self.state.settings
        refusal = None
        if any(call.counted_in is group.token for call in batch.calls):
            refusal = (
                f"{name} already holds the clipped gradients of this forward pass's samples. "
                "Add their losses and call backward once, or zero the gradients first"
            )
        elif settings.loss_scale is None and group.backwards >= settings.framework_batches:
            refusal = (
                f"another backward reached {name} before a step. To accumulate a Group, give "
                "attach loss_scale (1/k for loss / k, else 1), so that the norms keep their "
                "meaning; otherwise zero the gradients first"
            )
        refusal = refusal if batch.has_data else None
        if settings.only_measures or group.has_ended(may_accumulate=refusal is None):
            state.group = Group(state.registry)
            refuse_master_copies(group)
        elif refusal:
            raise ClippingError(refusal)
        return state.group

    def _weigh(self, request: Request, batch: BatchGradients) -> None:
        """Find the norms in true units, and from them the weights."""
        state, loss, step = self.state, request.loss, self.state.noise.steps
        settings, tuner, dtype = state.settings, state.tuner, widest(loss.device)
        unit = settings.unit(batch.size)
        if state.scaler is not None:
            unit = unit / state.scaler.scale(torch.ones((), device=loss.device)).to(dtype)
        loss_weights, is_watched = None, False
        if settings.is_tuned:
            tuner.move_to(loss.device)
            is_watched = tuner.watches(step)
        if settings.is_tuned and batch.size:
            # The graph's saved tensors are read first, as measuring frees them.
            if (
                found := loss_graph.loss_weights(loss, request.grad, batch.sum_by_sample)
            ) is not None:
                loss_weights = found.to(loss.device, dtype) * unit
            if is_watched and self._looks_for_turn():
                self._show_witness(loss)
        if batch.size:
            bounds = settings.bounds(step)
            squares = batch.squared_norms(layers_of(state, bounds, request.names))
            norms = {layer: each.sqrt() * unit for layer, each in squares.items()}
            self.last, self.rules = weigh(state, bounds, norms, loss_weights), batch.rules
        else:
            self.last = Weighing(loss.new_empty(0, dtype=dtype))
        if is_watched:
            sums, earlier = tuner.statistics(self.last.norms, loss_weights), state.group.statistics
            state.group.statistics = sums if earlier is None else earlier.to(sums) + sums
        self.last.norms = self.last.norms.to(accumulator(loss.dtype))

    def _looks_for_turn(self) -> bool:
        state, settings, ranks = self.state, self.state.settings, self.state.group.ranks
        # A σ that was given does not follow C, and would drown the gradient once C shrinks.
        if settings.sigma is not None and any(settings.noise_levels(state.steps).values()):
            return False
        # Frameworks save only the first rank's state, so only that rank keeps features.
        return not state.tuner.is_past_turn() and (ranks is None or ranks.is_first)

    def _show_witness(self, loss: Tensor) -> None:
        witness = self.state.tuner.witness
        witness.see(loss_graph.first_layer_input(loss), loss_graph.last_layer_input(loss))
        if self.state.noise.steps == WARM_UP and not witness.has_features:
            warnings.warn(
                "attach finds no linear layer or convolution whose input it can read, so it will "
                "clip, but cannot see when the model starts to memorise. Give it sigma",
                stacklevel=1,
            )

    def _count(self, batch: int, device: torch.device) -> None:
        """Add the batch to the Group, and rescale what `.grad` already holds to match."""
        state, group, ranks = self.state, self.state.group, self.state.group.ranks
        processes = ranks.size if ranks else 1
        group.size, group.unshared = group.size + batch, group.unshared + batch
        group.last_batch = batch
        group.backwards += 1
        if ranks and ranks.syncs:
            seed = state.noise.state_on(device)[0]
            zero = torch.zeros_like(seed)
            own = [zero + group.unshared, zero + batch, seed * ranks.is_first]
            sums = ranks.total(torch.stack([each.long() for each in own]))
            state.noise.adopt_seed(sums[2])
            samples, batches = map(scalars.settled, sums[:2].to(widest(device)))
            group.size, group.unshared = group.size - group.unshared + samples, 0
            # No exchange follows a penalty's backward, so every rank must weight it alike.
            group.last_batch = batches / processes
        # The ranks' gradients will be averaged, so each divides by its part of the Group.
        estimate = group.size + group.unshared * (processes - 1)
        group.divide_by(state.settings.divisor(estimate) / processes)

    def _scale(self, batch: Scalar) -> Scalar:
        """What turns the loss of a batch of this size into its part of the Group's."""
        if self.state.settings.only_measures:
            return 1.0
        return self.state.settings.unit(batch) / or_one(self.state.group.divisor)

    def _pass_through(self, request: Request, batch: Scalar) -> None:
        """A backward with nothing to clip, weighted as the loss of a batch of this size."""
        if request.others:
            accumulate([request.loss], [request.grad], request.others, retain_graph=True)
        grad = (request.grad * self._scale(batch)).to(request.grad.dtype)
        accumulate([request.loss], [grad], list(request.leaves.values()), request.retain_graph)
