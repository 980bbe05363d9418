import torch
from torch import nn

import ndsgd_kernels as nk


def test_a_linear_model_flips_exactly_within_the_radius():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[1.0, 1.0], [-1.0, -1.0]])
    # Moving both coordinates by 0.3 changes their sum by 0.6.
    x = torch.tensor([[0.1, 0.0], [-0.55, 0.0], [0.0, 0.65], [-3.0, 0.0], [5.0, 5.0]])
    assert nk.critical_sample_ratio(model, x, data_range=255) == 0.4
    assert nk.critical_sample_ratio(model, x, data_range=2550) == 0.8
    assert model.weight.grad is None
    assert model.training
