"""A versioned `state_dict` for objects whose state is a few named attributes."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor


class Stateful:
    _version: ClassVar[int] = 1
    _saved: ClassVar[tuple[str, ...]]

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only, so `torch.load(weights_only=True)` reads it back."""
        return {"version": self._version} | {
            name.lstrip("_"): copy.deepcopy(getattr(self, name)) for name in self._saved
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned, in this release or an earlier one."""
        names = {name.lstrip("_"): name for name in self._saved}
        if state.get("version") != self._version or not names.keys() <= state.keys():
            raise ValueError(
                f"state is not a version {self._version} state of {type(self).__name__}"
            )
        for key, name in names.items():
            current, value = getattr(self, name), copy.deepcopy(state[key])
            setattr(self, name, value.to(current.device) if torch.is_tensor(current) else value)


def copy_weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """A copy of the parameters and buffers that `load_state_dict` puts back in place."""
    return copy.deepcopy(model.state_dict())
