"""Callbacks for Lightning's `Trainer`."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, XLAStrategy
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from ndsgd_kernels.clipping.clipper import Clipper, attach
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.recording.inputs import find_inputs
from ndsgd_kernels.clipping.step.settings import Setting
from ndsgd_kernels.dimension.monitor import LIDMonitor
from ndsgd_kernels.integrations.lifecycle import Holder, Tool, check_whole, latest_lids, unsupported
from ndsgd_kernels.noisy_labels.d2l import D2L
from ndsgd_kernels.noisy_labels.evaluation import call_model


class _Callback(Holder[Tool], Callback):
    def on_train_end(self, *_: Any) -> None:
        self._detach()

    on_exception = on_train_end

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles its Trainer to start processes. A copy attaches afresh."""
        return vars(self) | {"_tool": None, "_waiting": self.state_dict()}


class NDSGDCallback(_Callback[Clipper]):
    """Trains with NDSGD. The arguments are those of `attach`.

    `loss_scale` states only a factor of your own, as under manual optimization.
    """

    def __init__(
        self, max_grad_norm: Setting | None = None, sigma: Setting | None = None, **options: Any
    ) -> None:
        self._options = {"max_grad_norm": max_grad_norm, "sigma": sigma, **options}
        self._batches: list[Any] = []  # one from each loader, until their backward

    @property
    def clipper(self) -> Clipper:
        return self.tool

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | XLAStrategy):
            raise unsupported(type(trainer.strategy).__name__)
        defaults: dict[str, Any] = {
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            # A manual backward runs before training_step has returned.
            "methods": ("forward", "training_step")
            if pl_module.automatic_optimization
            else "forward",
        }
        decorated = getattr(pl_module.training_step, "__wrapped__", None)
        clipper = attach(pl_module, trainer.optimizers, **defaults | self._options)
        if decorated and "training_step" in vars(pl_module):
            # Lightning looks through one wrapper only, to see whether to pass batch_idx.
            pl_module.training_step.__wrapped__ = decorated
        self._start(clipper, trainer.global_step)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any
    ) -> None:
        if pl_module.automatic_optimization:
            self._batches = _by_loader(trainer.fit_loop._combined_loader, batch)
            self.clipper._has_declared = False

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if pl_module.automatic_optimization:
            own = self._options.get("loss_scale") or 1
            self.clipper.loss_scale = own / trainer.accumulate_grad_batches
            batches, self._batches = self._batches, []
            if len(batches) > 1 and not self.clipper._has_declared:
                self._declare_as_unrelated(batches)

    def _declare_as_unrelated(self, batches: list[Any]) -> None:
        """Each loader draws on its own, so row i of two batches is two samples."""
        if self._options.get("batch_dim"):
            raise ClippingError("with batch_dim and several loaders, call clipper.declare_batch")
        samples = 0
        for batch in batches:
            found = find_inputs({"batch": batch})
            if not found:  # under mode="max_size", a loader that has run out gives None
                continue
            first = found[0]
            owners = torch.arange(len(first.tensor)) if first.owners is None else first.owners
            self.clipper.declare_batch(first.tensor, owners.where(owners < 0, owners + samples))
            samples += first.count or len(first.tensor)


def _by_loader(loaders: CombinedLoader, batch: Any) -> list[Any]:
    """Lightning gives a batch the structure in which it was given the loaders."""
    return loaders._spec.flatten_up_to(batch) if len(loaders.flattened) > 1 else [batch]


class D2LCallback(_Callback[D2L]):
    """Runs D2L after each epoch. Use `loss` in `training_step`; the arguments are `D2L`'s."""

    def __init__(self, layer: nn.Module | str, **options: Any) -> None:
        self._forward = options.pop("forward", call_model)
        self._options = {"layer": layer, **options}
        self._loss_was_used = False

    @property
    def d2l(self) -> D2L:
        return self.tool

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """In place of cross-entropy."""
        self._loss_was_used = True
        if self._tool is None:
            return self._options.get("base_loss", F.cross_entropy)(logits, y)
        return self.d2l.loss(logits, y)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._forward is call_model and not is_overridden("forward", pl_module):
            raise ValueError(
                f"{type(pl_module).__name__} has no forward method, so give D2LCallback "
                "forward=lambda module, batch: ... to say how to run it"
            )
        check_whole(pl_module)
        options = {"epochs": _epochs(trainer), **self._options}
        if options["epochs"] is None:
            raise ValueError("D2L needs the number of epochs: set max_epochs, or give it epochs")
        d2l = D2L(pl_module, trainer.optimizers, forward=self._run, **options)
        self._start(d2l, trainer.global_step)
        self._loss_was_used = False

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """`on_train_epoch_end` would come after validation, and after its checkpoint."""
        if not trainer.is_last_batch:
            return
        if not self._loss_was_used:
            raise ValueError("training_step must use D2LCallback.loss in place of cross-entropy")
        mode = trainer.fit_loop._combined_loader._mode
        batches = (batch for batch, *_ in CombinedLoader(trainer.train_dataloader, mode))
        values = {"d2l/lid": self.d2l.end_epoch(batches), "d2l/alpha": self.d2l.alpha}
        pl_module.log_dict(values, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)

    def _run(self, module: Any, batch: Any) -> Any:
        """The forward pass on a batch that is prepared as for `training_step`."""
        strategy = module.trainer.strategy
        batch = module._on_before_batch_transfer(strategy.precision_plugin.convert_input(batch))
        with strategy.precision_plugin.forward_context():
            return self._forward(module, strategy.batch_to_device(batch))


def _epochs(trainer: Trainer) -> int | None:
    """The number of epochs that the run will take, if that is known."""
    limits = [trainer.max_epochs or -1]
    if trainer.max_steps > 0 and isinstance(trainer.num_training_batches, int):
        steps = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
        limits.append(-(-trainer.max_steps // steps))
    return min((limit for limit in limits if limit > 0), default=None)


class LIDCallback(_Callback[LIDMonitor]):
    """Logs each layer's latest LID. The arguments are those of `LIDMonitor`."""

    def __init__(self, layers: str | Iterable[str], **options: Any) -> None:
        self._options = {"layers": layers, **options}

    @property
    def monitor(self) -> LIDMonitor:
        return self.tool

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(LIDMonitor(pl_module, **self._options), trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Reading the values waits for a GPU.
        if trainer._logger_connector.should_update_logs or trainer.is_last_batch:
            pl_module.log_dict(latest_lids(self.monitor))
