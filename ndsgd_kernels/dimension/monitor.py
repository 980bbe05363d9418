"""Records the LID of named layers during any training run."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from ndsgd_kernels.common.modules import find_layer, first_tensor
from ndsgd_kernels.common.state import Stateful
from ndsgd_kernels.dimension.estimators import pooled_dimension
from ndsgd_kernels.dimension.regularizer import batch_lid


class LIDMonitor(Stateful):
    """Records the mean LID of each named layer's output, within the batch, as the model trains.

    Calls in eval mode are ignored, and so are those that checkpointing repeats. Recording changes
    no output or gradient, and does not wait for a GPU.

    Args:
        model: Any module. Attach the monitor before a compiled model's first call.
        layers: Names as in `model.named_modules()`. A layer's output has the samples on its first
            axis; of a tuple or a dict, the first item counts.
        k: The number of neighbours; lower in a batch too short for it.
        every: Record one call in this many, from the first.
    """

    _saved = ("_history", "_calls")

    def __init__(
        self, model: nn.Module, layers: str | Iterable[str], k: int = 20, every: int = 1
    ) -> None:
        if not isinstance(k, int) or k < 2:
            raise ValueError(f"k must be an integer of at least 2, got {k!r}")
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a positive integer, got {every!r}")
        names = [layers] if isinstance(layers, str) else list(layers)
        modules = {name: find_layer(model, name) for name in names}
        if not modules:
            raise ValueError("layers must name at least one layer")
        self.k, self.every = k, every
        self._calls = dict.fromkeys(modules, 0)
        self._history: dict[str, list[float]] = {name: [] for name in modules}
        self._unread: dict[str, list[Tensor]] = {name: [] for name in modules}
        self._hooks = [
            module.register_forward_hook(functools.partial(self._hook, name))
            for name, module in modules.items()
        ]

    @property
    def history(self) -> dict[str, list[float]]:
        """Each layer's values: item i is of its call i * every, and NaN if that had no estimate."""
        self._read()
        return {name: list(values) for name, values in self._history.items()}

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("calls", self._calls).keys() != self._calls.keys():
            raise ValueError(f"state is of layers {list(state['calls'])}, not {list(self._calls)}")
        self._read()
        super().load_state_dict(state)

    def detach(self) -> None:
        """Stop recording and leave the model as it was. The history stays."""
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _read(self) -> None:
        for name, unread in self._unread.items():
            self._history[name] += [value.item() for value in unread]
            unread.clear()

    def _hook(self, name: str, module: nn.Module, _: object, output: object) -> None:
        if module.training:
            # Compiled code would be specialised on the counters, and compiled again at each step.
            compiling = torch.compiler.is_compiling()
            (torch.compiler.disable(self._record) if compiling else self._record)(name, output)

    def _record(self, name: str, output: object) -> None:
        if ModuleTracker().is_bw:
            return
        call, self._calls[name] = self._calls[name], self._calls[name] + 1
        if call % self.every:
            return
        value = pooled_dimension(batch_lid(first_tensor(output).detach(), self.k))
        if value.is_cpu:
            self._history[name].append(value.item())
        else:
            self._unread[name].append(value)
