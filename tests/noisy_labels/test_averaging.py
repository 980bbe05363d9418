import pytest
import torch
from torch import nn

from ndsgd_kernels.noisy_labels.averaging import WeightAverage


def test_the_average_is_lent_and_follows_a_layer_unfrozen_later():
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    average = WeightAverage(model, optimizer)
    average.steps = 499
    for value in (1.0, 7.0):
        nn.init.constant_(model.weight, value)
        optimizer.step()
    model.bias.requires_grad_(True)
    bias = model.bias.item()
    with average.applied():
        assert model.weight.item() == pytest.approx(1 + 6 / 101)
        assert model.bias.item() == bias
    assert model.weight.item() == 7
