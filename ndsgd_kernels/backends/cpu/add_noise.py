from torch import Tensor

from ndsgd_kernels.backends.cpu import native


def add_noise(
    tensors: list[Tensor],
    scales: list[float],
    stds: list[float],
    offsets: list[int],
    state: Tensor,
    strength: Tensor | None = None,
) -> None:
    if strength is not None:
        stds = [std * strength.item() for std in stds]
    native().add_noise(tensors, scales, stds, offsets, state)
