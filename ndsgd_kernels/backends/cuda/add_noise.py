import torch
from torch import Tensor

from ndsgd_kernels.backends.cuda import native
from ndsgd_kernels.backends.layout import in_place

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}


def add_noise(
    tensors: list[Tensor],
    scales: list[float],
    stds: list[float],
    offsets: list[int],
    state: Tensor,
    strength: Tensor | None = None,
) -> None:
    """CPU tensors run the kernel's threads on the host, which is how it is tested without a GPU."""
    state = state.contiguous()
    pointers = state.data_ptr(), 0 if strength is None else strength.data_ptr()
    with in_place(tensors) as targets:
        rows = [
            (target.data_ptr(), DTYPE_CODES[target.dtype], target.numel(), *swap, *settings)
            for (target, swap), *settings in zip(targets, offsets, scales, stds, strict=True)
        ]
        if state.is_cuda:
            with torch.cuda.device(state.device):
                stream = torch.cuda.current_stream().cuda_stream
                native().add_noise(rows, *pointers, state.device.index, stream)
        else:
            native().add_noise_on_host(rows, *pointers)
