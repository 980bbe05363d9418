import torch


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` are kept and returned in."""
    return torch.float64 if dtype == torch.float64 else torch.float32
