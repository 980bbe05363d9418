import os

import pytest
import torch

DRY_RUN = os.environ.get("NDSGD_DRY_RUN") == "1"


@pytest.fixture
def gpu():
    """The device. NDSGD_DRY_RUN=1 tries the benchmarks' own code, on the CPU at toy sizes."""
    if not (DRY_RUN or torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    yield torch.device("cpu" if DRY_RUN else "cuda")
    torch.cuda.empty_cache()


@pytest.fixture
def size():
    """Chooses between a benchmark's real size and its toy size."""
    return lambda real, toy: toy if DRY_RUN else real
