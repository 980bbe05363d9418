import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import ndsgd_kernels as nk

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def layouts(*batch, dtype=torch.float32):
    """Row-major, misaligned, transposed, channels-last, strided, empty and scalar."""
    randn = functools.partial(torch.randn, dtype=dtype)
    return [
        randn(*batch, 64),
        randn(*batch, 66)[..., 1:65],
        randn(*batch, 7, 5).mT,
        randn(*batch, 4, 3, 2, 5).movedim(-1, -3),
        randn(*batch, 6, 8)[..., ::2],
        randn(*batch, 0),
        randn(batch),
    ]


def moved(tensor, device):
    """A copy on `device` with the same strides and alignment."""
    storage = (
        torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device, copy=True)
    )
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def matches_reference(device, op, *args, tolerance=None):
    """Run `op` here here and on the reference."""
    got = op(*tree_map_only(torch.Tensor, lambda tensor: moved(tensor, device), args))
    with nk.backend("reference"):
        expected = op(*args)
    assert_agree(got, expected, tolerance)


def assert_agree(got, expected, tolerance=None):
    """Errors count against each result's largest entry."""
    for ours, truth in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        share = tolerance or TOLERANCE.get(truth.dtype, 0)
        scale = truth.nan_to_num(0, 0, 0).abs().max().item() if truth.numel() else 0
        torch.testing.assert_close(
            ours.to(truth.device), truth, rtol=0, atol=share * scale, equal_nan=True
        )


class Doubles(TorchDispatchMode):
    """Finds the largest float64 tensor that is made."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float64:
                self.largest = max(self.largest, tensor.numel())
        return result
