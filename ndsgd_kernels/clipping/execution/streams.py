"""Orders a step's work between the caller's stream and those that the forward ran on.

A hook runs on its node's stream, which is the forward's. The engine makes the caller wait only for
the streams of leaves, and the pass that finds the norms ends before it reaches any.
"""

from collections.abc import Callable
from typing import Any

import torch


def current_stream(device: torch.device) -> Any:
    return torch.accelerator.current_stream() if device.type in ("cuda", "xpu") else None


class Streams:
    def __init__(self, device: torch.device) -> None:
        self._device, self._own = device, current_stream(device)
        self._others: set[Any] = set()

    def noting(self, hook: Callable[[Any], None]) -> Callable[[Any], None]:
        """The hook, made to note the stream that it runs on."""
        if self._own is None:
            return hook

        def noted(grads: Any) -> None:
            self._others.add(current_stream(self._device))
            hook(grads)

        return noted

    def wait(self) -> None:
        """Before the caller's stream reads what the hooks made."""
        for other, own in self._pairs():
            own.wait_stream(other)

    def release(self) -> None:
        """After it has: their memory goes back to the streams that allocated it."""
        for other, own in self._pairs():
            other.wait_stream(own)

    def _pairs(self) -> list[tuple[Any, Any]]:
        """Each stream that a hook ran on, with the caller's on the same device."""
        owns = {
            other: self._own
            if self._own is not None and other.device == self._own.device
            else torch.accelerator.current_stream(other.device)
            for other in self._others
        }
        return [(other, own) for other, own in owns.items() if other != own]
