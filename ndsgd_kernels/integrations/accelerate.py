"""NDSGD in a loop that uses Accelerate."""

from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.clipping import clipper
from ndsgd_kernels.clipping.step.settings import Setting
from ndsgd_kernels.integrations.lifecycle import Overrides, unsupported


def attach(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    max_grad_norm: Setting | None = None,
    sigma: Setting | None = None,
    **options: Any,
) -> clipper.Clipper:
    """`ndsgd_kernels.attach`, for what `accelerator.prepare` returned.

    The clipper knows how `accelerator.backward` scales the loss, and is part of
    `accelerator.save_state`. `loss_scale` states only a factor of your own.
    """
    check_engine(accelerator)
    attached = clipper.attach(
        model, optimizer, max_grad_norm, sigma, scaler=accelerator.scaler, **options
    )

    def backward(inner: Any, loss: Tensor, **kwargs: Any) -> None:
        attached.scaler = accelerator.scaler
        attached._divide_losses_by(accelerator.gradient_accumulation_steps)
        try:
            inner(loss, **kwargs)
        finally:
            attached._divide_losses_by(1)

    Overrides(accelerator).wrap("backward", backward)
    accelerator.register_for_checkpointing(attached)
    return attached


def check_engine(accelerator: Accelerator) -> None:
    """These engines keep the gradients in buffers of their own."""
    kind = accelerator.distributed_type
    if kind in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA):
        raise unsupported(kind.value)
    if kind == DistributedType.FSDP and not accelerator.is_fsdp2:
        raise unsupported("FSDP version 1")
