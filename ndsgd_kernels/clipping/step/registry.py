"""Which parameters are clipped. Models change, so each backward checks that it still holds."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, is_, itemgetter

from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.clipping._torch.shards import Shards, is_distributed, local
from ndsgd_kernels.clipping._torch.step_internals import members
from ndsgd_kernels.clipping.distributed import refuse_inner_wrappers
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.common.modules import unwrapped

Excluded = str | Tensor | nn.Module


def _is_within(name: str, prefix: str) -> bool:
    return name == prefix or not prefix or name.startswith(f"{prefix}.")


def parameters_in(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(map(itemgetter("params"), optimizer.param_groups)))


def _trainable(parameters: Iterable[Tensor]) -> list[bool]:
    return list(map(attrgetter("requires_grad"), parameters))


class ParameterRegistry:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        exclude: Iterable[Excluded],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        self.model = unwrapped(model)
        refuse_inner_wrappers(self.model)
        self._has_optimizer = optimizer is not None
        self._optimizers = list(optimizer) if isinstance(optimizer, Sequence) else []
        if optimizer is not None and not isinstance(optimizer, Sequence):
            self._optimizers = [optimizer]
        for each in self._optimizers:
            if not hasattr(each, "param_groups"):
                raise TypeError(f"optimizer must be a torch optimizer, got {type(each).__name__}")
        self._exclude = [exclude] if isinstance(exclude, Excluded) else list(exclude)
        for entry in self._exclude:
            if not isinstance(entry, Excluded):
                kind = type(entry).__name__
                raise TypeError(f"exclude takes names, parameters and modules, got {kind}")
        self.check_names("exclude", [entry for entry in self._exclude if isinstance(entry, str)])
        self.holdings: list[set[str]] = []  # the clipped parameters of each optimizer
        self._read()

    def refresh(self) -> None:
        now = members(self._modules)
        is_same = len(now) == len(self._members) and all(map(is_, now, self._members))
        # FSDP makes its gathered parameters as it runs.
        if self.shards or not is_same or _trainable(self.parameters.values()) != self._trainable:
            self._read()

    def _read(self) -> None:
        roots = [self.model, *(each for each in self._exclude if isinstance(each, nn.Module))]
        self._modules = [module for root in roots for module in root.modules()]
        self._members = members(self._modules)
        self._checked: list[object] | None = None  # the optimizers' parameters that passed `check`
        self._stepped: dict[tuple[int, ...], dict[str, None]] = {}
        self.shards = Shards(self.model)
        owners = self.shards.owners()
        self.parameters = {n: owners.get(id(p), p) for n, p in self.model.named_parameters()}
        self._trainable = _trainable(self.parameters.values())
        excluded = (p for entry in self._exclude for p in self._parameters_of(entry))
        self._excluded = {id(owners.get(id(p), p)) for p in excluded}
        self.clipped = {
            name: parameter
            for name, parameter in self.parameters.items()
            if parameter.requires_grad and id(parameter) not in self._excluded
        }
        self.names = {id(parameter): name for name, parameter in self.clipped.items()}
        self.names |= {key: self.names[id(p)] for key, p in owners.items() if id(p) in self.names}

    def grads(self, names: Iterable[str]) -> list[Tensor]:
        """The tensors in which this process holds the gradients of these parameters."""
        parameters = [each for each in map(self.parameters.get, names) if each is not None]
        grads = [grad for each in parameters if (grad := each.grad) is not None]
        if not self.shards:
            return grads
        unreduced = self.shards.unreduced_grads()
        return [*map(local, grads), *(unreduced[id(p)] for p in parameters if id(p) in unreduced)]

    def stepped_by(self, optimizer: Optimizer) -> dict[str, None]:
        """The names, in order, of the clipped parameters that any optimizer holds."""
        ids = tuple(map(id, parameters_in(optimizer)))
        if (names := self._stepped.get(ids)) is None:
            names = {self.names[key]: None for key in ids if key in self.names}
            if names:
                self._stepped[ids] = names
        return names

    def count(self) -> int:
        """The number of elements in the clipped parameters."""
        return sum(map(Tensor.numel, self.clipped.values()))

    def check_names(self, argument: str, prefixes: Iterable[str]) -> None:
        for prefix in filter(None, prefixes):
            if not self._parameters_of(prefix):
                raise ValueError(f"{argument} names {prefix!r}, but no parameter is called so")

    def check(self) -> None:
        """The model and the optimizers must agree on what is trained."""
        held_now = map(parameters_in, self._optimizers)
        summary: list[object] = [(list(map(id, each)), _trainable(each)) for each in held_now]
        if summary != self._checked:
            self._check()
            self._checked = summary

    def _check(self) -> None:
        self.holdings = [] if self._has_optimizer else [set(self.clipped)]
        for optimizer in self._optimizers:
            self.holdings.append(held := set())
            for number, group in enumerate(optimizer.param_groups):
                for place, parameter in enumerate(group["params"]):
                    if name := self.names.get(id(parameter)):
                        held.add(name)
                    elif parameter.requires_grad and id(parameter) not in self._excluded:
                        raise ClippingError(
                            f"the optimizer's param_groups[{number}]['params'][{place}], of shape "
                            f"{list(parameter.shape)}, is not part of the attached model, so it "
                            "would not be clipped. Register it in the model, or list it in "
                            "exclude. Master copies of the model's weights are not supported"
                        )
        optimized = set().union(*self.holdings)
        for name, parameter in self.clipped.items():
            if name not in optimized:
                raise ClippingError(
                    f"{name} is trainable, but no attached optimizer holds it. Add it to one, "
                    "freeze it, list it in exclude, or detach and attach again"
                )
            if parameter.is_complex():
                raise ClippingError(f"{name} is complex. Store it as real, or list it in exclude")
            if not self.shards and is_distributed(parameter):
                raise ClippingError(f"{name} is split across ranks; only FSDP2's sharding works")

    def _parameters_of(self, entry: Excluded) -> list[Tensor]:
        if isinstance(entry, str):
            named = self.model.named_parameters(remove_duplicate=False)
            return [parameter for name, parameter in named if _is_within(name, entry)]
        return [entry] if isinstance(entry, Tensor) else list(entry.parameters())
