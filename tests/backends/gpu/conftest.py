from contextlib import nullcontext

import pytest
import torch

import ndsgd_kernels as nk
from tests.backends.gpu.hardware import suits_triton


@pytest.fixture
def gpu(poisoned):
    """The Triton backend's device: CUDA, or the CPU with every access checked."""
    pytest.importorskip("triton")
    if not suits_triton():
        pytest.skip("the Triton kernels do not serve this GPU")
    from tests.backends.gpu.interpreter import sanitized

    on_gpu = torch.cuda.is_available()
    with nk.backend("triton"), nullcontext() if on_gpu else sanitized():
        yield torch.device("cuda" if on_gpu else "cpu")
