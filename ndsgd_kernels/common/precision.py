import torch

WITHOUT_FLOAT64 = ("mps",)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` are kept and returned in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widest(device: torch.device) -> torch.dtype:
    """The most precise dtype that `device` computes in."""
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64
