"""Callbacks for the Hugging Face `Trainer`.

Its events show a callback neither the loss nor the checkpoint's folder, so each callback takes
the trainer and wraps a few of its methods.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from ndsgd_kernels.clipping.clipper import Clipper, attach
from ndsgd_kernels.clipping.step.settings import Setting
from ndsgd_kernels.common.modules import first_tensor
from ndsgd_kernels.dimension.monitor import LIDMonitor
from ndsgd_kernels.integrations.accelerate import check_engine
from ndsgd_kernels.integrations.lifecycle import (
    Holder,
    Overrides,
    Tool,
    check_whole,
    latest_lids,
    unsupported,
)
from ndsgd_kernels.integrations.trainer_samples import count_samples, declarations
from ndsgd_kernels.noisy_labels.d2l import D2L, IGNORE_INDEX
from ndsgd_kernels.noisy_labels.evaluation import evaluating


class _Callback(Holder[Tool], TrainerCallback):
    _file: str  # in each checkpoint's folder

    def __init__(self, trainer: Trainer) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(f"trainer must be a transformers.Trainer, got {type(trainer).__name__}")
        self.trainer = trainer
        self._while_training = Overrides(trainer)
        lasting = Overrides(trainer)
        lasting.wrap("_save_optimizer_and_scheduler", self._save)
        lasting.wrap("_load_optimizer_and_scheduler", self._load)
        lasting.wrap("train", self._train)

    def _begin(self) -> Tool:
        raise NotImplementedError

    def _end(self) -> None:
        self._while_training.undo()
        self._detach()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._end()  # auto_find_batch_size begins again within one call of train()
        self._start(self._begin(), self.trainer.state.global_step)

    def _train(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """No event follows an exception."""
        try:
            return inner(*args, **kwargs)
        finally:
            self._end()

    def _save(self, inner: Callable[[str], None], folder: str) -> None:
        inner(folder)
        if self.trainer.args.should_save and self in self.trainer.callback_handler.callbacks:
            torch.save(self.state_dict(), Path(folder, self._file))

    def _load(self, inner: Callable[[str], None], folder: str) -> None:
        inner(folder)
        file = Path(folder, self._file)
        self._tool = None  # an earlier run's state must not stand in for a missing file
        self.load_state_dict(torch.load(file, "cpu", weights_only=True) if file.exists() else {})


class NDSGDCallback(_Callback[Clipper]):
    """Trains with NDSGD. The arguments after `trainer` are those of `attach`.

    It turns off the Trainer's default clipping of the mean gradient. A sample is an example of the
    data set: a packed document in TRL's `SFTTrainer`, a pair in its `DPOTrainer` and
    `RewardTrainer`, and a row of all columns in sentence-transformers' trainer.
    """

    _file = "ndsgd.pt"

    def __init__(
        self,
        trainer: Trainer,
        max_grad_norm: Setting | None = None,
        sigma: Setting | None = None,
        **options: Any,
    ) -> None:
        super().__init__(trainer)
        self._own_scale = options.pop("loss_scale", None) or 1
        self._options = {"max_grad_norm": max_grad_norm, "sigma": sigma, **options}
        self._arguments = Overrides(trainer.args)
        self._divides_by_count: bool | None = None
        self._group_size = 0.0  # per rank, where the loss is a share of the Group's; else 0

    @property
    def clipper(self) -> Clipper:
        return self.tool

    def _begin(self) -> Clipper:
        trainer = self.trainer
        check_engine(trainer.accelerator)
        if trainer.args.n_gpu > 1:
            raise unsupported("DataParallel")
        clipper = attach(trainer.model, trainer.optimizer, **self._options)
        if trainer.args.max_grad_norm == TrainingArguments.max_grad_norm:
            self._arguments.set("max_grad_norm", 0.0)
        self._divides_by_count = None
        self._while_training.wrap("get_batch_samples", self._get_batch_samples)
        self._while_training.wrap("training_step", self._training_step)
        self._while_training.wrap("compute_loss", self._compute_loss)
        return clipper

    def _end(self) -> None:
        super()._end()
        self._arguments.undo()

    def _get_batch_samples(self, inner: Callable[..., Any], *args: Any) -> Any:
        trainer = self.trainer
        batches, count = inner(*args)
        self._group_size = 0
        if count is None or (len(batches) == 1 and trainer.args.world_size == 1):
            return batches, count
        if self._divides_by_count is None:
            self._divides_by_count = _divides_by_count(trainer, batches[0], count)
        if not self._divides_by_count:
            return batches, None  # or the Trainer would multiply a mean by the number of ranks
        samples = sum(count_samples(trainer, batch) for batch in batches)
        size = torch.tensor(float(samples), device=trainer.args.device)
        if trainer.args.average_tokens_across_devices:
            size = trainer.accelerator.reduce(size, "mean")
        self._group_size = size.item()
        return batches, count

    def _training_step(
        self, inner: Callable[..., Tensor], model: nn.Module, inputs: Any, count: Any = None
    ) -> Tensor:
        trainer, scale = self.trainer, self._own_scale
        if _divides_by_steps(trainer, count):
            scale /= trainer.current_gradient_accumulation_steps
        if self._group_size and self._options.get("loss_reduction") != "sum":
            scale *= count_samples(trainer, inputs) / self._group_size
        self.clipper.loss_scale, self.clipper.scaler = scale, trainer.accelerator.scaler
        return inner(model, inputs, count)

    def _compute_loss(
        self, inner: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Here the inputs are on the device, and so the very tensors that the model gets."""
        if torch.is_grad_enabled():
            for tensor, owners in declarations(self.trainer, inputs):
                self.clipper.declare_batch(tensor, owners)
        return inner(model, inputs, *args, **kwargs)


def _divides_by_steps(trainer: Trainer, count: Tensor | None) -> bool:
    """Whether `Trainer.training_step` divides the loss by the number of batches in the Group."""
    if trainer.loss_is_scaled_for_ga is not None:
        return not trainer.loss_is_scaled_for_ga
    counts = trainer.model_accepts_loss_kwargs and count is not None
    return not counts and trainer.compute_loss_func is None


def _divides_by_count(trainer: Trainer, batch: Mapping[str, Any], count: Tensor) -> bool:
    """Whether the loss is divided by the Group's number of labels.

    The Trainer assumes so of any model that takes keywords, yet many return their batch's mean.
    """
    losses = []
    device = trainer.args.device
    for trial in (count, 16 * count):
        with (
            evaluating(trainer.model),
            torch.random.fork_rng(
                [] if device.type == "cpu" else [device], device_type=device.type
            ),
            trainer.compute_loss_context_manager(),
        ):
            inputs = dict(trainer._prepare_inputs(batch))
            loss = trainer.compute_loss(trainer.model_wrapped, inputs, num_items_in_batch=trial)
        losses.append(loss.item())
    # TRL has noted these trials for its next evaluation's log.
    getattr(trainer, "_metrics", {}).get("eval", {}).clear()
    # Without a label, a sum is 0 and a mean is NaN.
    return losses[0] == 0 or (math.isfinite(losses[0]) and not math.isclose(*losses, rel_tol=1e-3))


class D2LCallback(_Callback[D2L]):
    """Trains a classifier with D2L's loss. The arguments after `trainer` are those of `D2L`."""

    _file = "d2l.pt"

    def __init__(self, trainer: Trainer, layer: nn.Module | str, **options: Any) -> None:
        super().__init__(trainer)
        self._options = {"layer": layer, **options}
        self._loss_was_used = False

    @property
    def d2l(self) -> D2L:
        return self.tool

    def _begin(self) -> D2L:
        trainer = self.trainer
        if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
            raise ValueError(
                "D2L supplies the loss, so the trainer can have neither compute_loss_func nor "
                "label smoothing. Give D2LCallback a base_loss"
            )
        if not hasattr(trainer.train_dataset, "__len__"):
            raise ValueError("D2L works by epochs, so train_dataset must have a length")
        check_whole(trainer.model)
        epochs = trainer.state.num_train_epochs
        d2l = D2L(trainer.model, trainer.optimizer, **{"epochs": epochs, **self._options})
        # The trainer's own loader is in use when an epoch's last step ends.
        self._loader = trainer.get_train_dataloader()
        self._loss_was_used = False
        self._while_training.set("compute_loss_func", self._loss)
        return d2l

    def _loss(self, outputs: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        logits = first_tensor(outputs).float()
        if logits.ndim != 2 or labels is None:
            raise ValueError('D2L needs "labels" in each batch, and logits of [samples, classes]')
        self._loss_was_used = True
        loss = self.d2l.loss if self.trainer.model.training else self.d2l.base_loss
        if num_items_in_batch is None:
            return loss(logits, labels)
        count = labels.ne(IGNORE_INDEX).sum()
        return torch.where(count > 0, loss(logits, labels), 0) * count / num_items_in_batch

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """`on_epoch_end` would come after the checkpoint of the epoch's last step."""
        if not self._loss_was_used:
            raise ValueError("the trainer's compute_loss must call compute_loss_func to use D2L")
        if float(epoch := self.trainer.state.epoch).is_integer():
            self._loader.set_epoch(int(epoch))
            self.d2l.end_epoch(self._loader.base_dataloader)


class LIDCallback(_Callback[LIDMonitor]):
    """Adds each layer's latest LID to the training logs. After `trainer`, see `LIDMonitor`."""

    _file = "lid.pt"

    def __init__(self, trainer: Trainer, layers: str | Iterable[str], **options: Any) -> None:
        super().__init__(trainer)
        self._options = {"layers": layers, **options}

    @property
    def monitor(self) -> LIDMonitor:
        return self.tool

    def _begin(self) -> LIDMonitor:
        self._while_training.wrap("log", self._log)
        return LIDMonitor(self.trainer.model, **self._options)

    def _log(self, inner: Callable[..., None], logs: Any, *args: Any, **kwargs: Any) -> None:
        """`on_log` would come after the loggers have written."""
        if "loss" in logs:
            logs.update(latest_lids(self.monitor))
        inner(logs, *args, **kwargs)
