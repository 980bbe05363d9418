"""The Gaussian stream of a clipper: one seed, a step counter, and a place for each element."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Mapping
from itertools import count

import torch
from torch import Tensor, nn

from ndsgd_kernels.clipping._torch.shards import is_distributed, local, local_offset
from ndsgd_kernels.clipping.step.scalars import Scalar
from ndsgd_kernels.ops.add_noise import add_noise

_ALIGNMENT = 256  # each parameter starts at a whole block of the generator


def default_seed(taken: Container[int]) -> int:
    """A seed that follows from the state of torch's generator, which it leaves as it is."""
    # Hashed, or the stream would be the one that torch's own Philox draws from.
    origin = torch.get_rng_state().numpy().tobytes()
    digests = (hashlib.sha256(b"%d %b" % (attempt, origin)).digest() for attempt in count())
    seeds = (int.from_bytes(digest[:8]) % 2**63 for digest in digests)
    return next(seed for seed in seeds if seed not in taken)


class Noise:
    def __init__(self, seed: int) -> None:
        if isinstance(seed, bool) or not isinstance(seed, int):
            raise TypeError(f"seed must be an integer, got {type(seed).__name__}")
        self.restart(seed, 0)

    def restart(self, seed: int, steps: int) -> None:
        self.seed, self.steps = seed % 2**63, steps
        # On the device, so that each replay of a CUDA graph draws afresh.
        self._states: dict[torch.device, Tensor] = {}

    def state_on(self, device: torch.device) -> Tensor:
        """int64 [2]: the seed and the step."""
        if device not in self._states:
            known = next(iter(self._states.values()), None)
            first = torch.tensor([self.seed, self.steps]) if known is None else known
            self._states[device] = first.to(device, copy=True)
        return self._states[device]

    def adopt_seed(self, seed: Tensor) -> None:
        self.state_on(seed.device)
        for state in self._states.values():
            state[0].copy_(seed)

    def advance(self) -> None:
        self.steps += 1
        for state in self._states.values():
            state[1].add_(1)

    def catch_up(self) -> None:
        """Read what only the device knows: the first rank's seed, and a CUDA graph's replays."""
        for state in self._states.values():
            self.seed, self.steps = state.tolist()

    def add(
        self,
        parameters: Mapping[str, nn.Parameter],
        stds: Mapping[str, float],
        strength: Scalar = 1.0,
    ) -> None:
        """Add noise of strength · std to each named gradient; `parameters` fixes their places."""
        launches: dict[torch.device, list[tuple[Tensor, float, int]]] = defaultdict(list)
        on_host = 1.0 if isinstance(strength, Tensor) else strength
        offset = 0
        for name, parameter in parameters.items():
            if (std := stds.get(name, 0) * on_host) and (grad := parameter.grad) is not None:
                if grad.is_sparse:
                    grad = parameter.grad = grad.to_dense()
                if type(grad) is not Tensor and is_distributed(grad):
                    launches[grad.device].append((local(grad), std, offset + local_offset(grad)))
                else:
                    launches[grad.device].append((grad, std, offset))
            offset -= parameter.numel() // -_ALIGNMENT * _ALIGNMENT
        for device, entries in launches.items():
            grads, deviations, offsets = zip(*entries, strict=True)
            factor = [strength.to(device, torch.float32)] if isinstance(strength, Tensor) else []
            scales, state = [1.0] * len(grads), self.state_on(device)
            add_noise(grads, scales, deviations, offsets, state, *factor)
