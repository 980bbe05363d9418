"""The Gaussian stream of a clipper: one seed, a step counter, and a place for each element."""

import hashlib
from collections import defaultdict

import torch
from torch import Tensor, nn

from ndsgd_kernels.clipping.shards import local, local_offset
from ndsgd_kernels.ops.add_noise import add_noise

_ALIGNMENT = 256  # each parameter starts at a whole block of the generator


class Noise:
    def __init__(self, seed: int | None) -> None:
        if seed is None:
            # Hashed, or the stream would be the one that torch's own Philox draws from.
            digest = hashlib.sha256(f"ndsgd {torch.initial_seed()}".encode()).digest()
            seed = int.from_bytes(digest[:8], "little")
        elif isinstance(seed, bool) or not isinstance(seed, int):
            raise TypeError(f"seed must be an integer, got {type(seed).__name__}")
        self.restart(seed, 0)

    def restart(self, seed: int, steps: int) -> None:
        self.seed, self.steps = seed % 2**63, steps
        # On the device, so that each replay of a CUDA graph draws afresh.
        self._states: dict[torch.device, Tensor] = {}

    def advance(self) -> None:
        self.steps += 1
        for state in self._states.values():
            state[1:].add_(1)

    def catch_up(self) -> None:
        """Count the steps that replays of a CUDA graph took without Python."""
        self.steps = max([self.steps, *(int(state[1]) for state in self._states.values())])

    def add(self, parameters: dict[str, nn.Parameter], stds: dict[str, float]) -> None:
        """Add noise to the gradients named in `stds`; `parameters` fixes each one's place."""
        launches: dict[torch.device, list[tuple[Tensor, float, int]]] = defaultdict(list)
        offset = 0
        for name, parameter in parameters.items():
            if stds.get(name) and (grad := parameter.grad) is not None:
                if grad.is_sparse:
                    grad = parameter.grad = grad.to_dense()
                launches[grad.device].append((local(grad), stds[name], offset + local_offset(grad)))
            offset += -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
        for device, entries in launches.items():
            if device not in self._states:
                self._states[device] = torch.tensor([self.seed, self.steps], device=device)
            grads, deviations, offsets = zip(*entries, strict=True)
            add_noise(grads, [1.0] * len(grads), deviations, offsets, self._states[device])
