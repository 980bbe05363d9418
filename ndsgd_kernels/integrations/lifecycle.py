"""What the callbacks of all frameworks share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar

from torch import nn
from torch.distributed.tensor import DTensor

from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.dimension.monitor import LIDMonitor


class Resumable(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


Tool = TypeVar("Tool", bound=Resumable)


class Holder(Generic[Tool]):
    """Holds a tool that can only be made once the framework has made its optimizer.

    A checkpoint is read before that, so its state waits here.
    """

    _tool: Tool | None = None
    _waiting: Mapping[str, Any] | None = None

    @property
    def tool(self) -> Tool:
        if self._tool is None:
            raise RuntimeError(f"{type(self).__name__} is ready once its trainer starts training")
        return self._tool

    def state_dict(self) -> dict[str, Any]:
        return dict(self._waiting or (self._tool.state_dict() if self._tool else {}))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._waiting = state_dict

    def _start(self, tool: Tool, steps_taken: int) -> None:
        """A run that has taken steps goes on from the checkpoint, or from where it stopped."""
        state = self.state_dict() if steps_taken else {}
        self._tool, self._waiting = tool, None
        if state:
            tool.load_state_dict(state)

    def _detach(self) -> None:
        if detach := getattr(self._tool, "detach", None):
            detach()


class Overrides:
    """Changes to the attributes of a framework's object, which `undo` takes back."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._undo: list[Callable[[], object]] = []

    def set(self, name: str, value: object) -> None:
        own = vars(self._target)
        if name in own:
            self._undo.append(functools.partial(own.__setitem__, name, own[name]))
        else:
            self._undo.append(functools.partial(own.pop, name, None))
        own[name] = value

    def wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method that it replaces as its first argument."""
        self.set(name, functools.partial(wrapper, getattr(self._target, name)))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def unsupported(engine: str) -> ClippingError:
    return ClippingError(f"samples cannot be clipped under {engine}; use DDP or FSDP2")


def check_whole(model: nn.Module) -> None:
    """A framework saves the first rank's callbacks only, which would lose the other shards."""
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError(
            "D2LCallback cannot save the rollback copy of a sharded model. Use ndsgd_kernels.D2L, "
            "and save its state on each rank"
        )


def latest_lids(monitor: LIDMonitor) -> dict[str, float]:
    return {f"lid/{layer}": values[-1] for layer, values in monitor.history.items() if values}
