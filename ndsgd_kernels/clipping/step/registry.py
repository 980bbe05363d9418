"""Which parameters are clipped. It is read afresh at each backward, as models change."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.clipping.distributed import refuse_inner_wrappers
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.shards import Shards, is_distributed, local
from ndsgd_kernels.common.modules import unwrapped

Excluded = str | Tensor | nn.Module


def _is_within(name: str, prefix: str) -> bool:
    return name == prefix or not prefix or name.startswith(f"{prefix}.")


class ParameterRegistry:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        exclude: Iterable[Excluded],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        self.model = unwrapped(model)
        refuse_inner_wrappers(self.model)
        self._optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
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
        self.refresh()

    def refresh(self) -> None:
        self.shards = Shards(self.model)
        owners = self.shards.owners()
        self.parameters = {n: owners.get(id(p), p) for n, p in self.model.named_parameters()}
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
        parameters = [self.parameters[name] for name in names if name in self.parameters]
        grads = [local(grad) for each in parameters if (grad := each.grad) is not None]
        if unreduced := self.shards.unreduced_grads():
            grads += [unreduced[id(each)] for each in parameters if id(each) in unreduced]
        return grads

    def stepped_by(self, optimizer: Optimizer) -> dict[str, None]:
        """The names, in order, of the clipped parameters that any optimizer holds."""
        held = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
        return {self.names[key]: None for key in held if key in self.names}

    def check_names(self, argument: str, prefixes: Iterable[str]) -> None:
        for prefix in filter(None, prefixes):
            if not self._parameters_of(prefix):
                raise ValueError(f"{argument} names {prefix!r}, but no parameter is called so")

    def check(self) -> None:
        """The model and the optimizers must agree on what is trained."""
        self.holdings = []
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
                            "would not be clipped. Register it in the model, or list it in exclude"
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
