import math

import pytest
import torch

import ndsgd_kernels as nk


def test_it_is_the_mean_log_lid_of_flattened_samples():
    features = torch.randn(40, 3, 2, 2)
    logs = nk.lid(features.flatten(1), 7).log()
    torch.testing.assert_close(nk.lid_regularizer(features, 7), logs.mean())
    expected = (logs - math.log(3)).square().mean()
    torch.testing.assert_close(nk.lid_regularizer(features, 7, target=3), expected)


@pytest.mark.parametrize("target", [4.0, 14.0])
def test_training_reaches_the_target(target):
    features = torch.randn(128, 10, requires_grad=True)
    optimizer = torch.optim.Adam([features], 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        nk.lid_regularizer(features, target=target).backward()
        optimizer.step()
    assert nk.lid(features).mean().item() == pytest.approx(target, rel=0.1)


@pytest.mark.parametrize("rows", [0, 1, 2, 30])
@pytest.mark.parametrize("target", [None, 3.0])
def test_a_batch_without_estimates_costs_nothing(rows, target):
    features = torch.ones(rows, 4, requires_grad=True)
    loss = nk.lid_regularizer(features, target=target)
    loss.backward()
    assert loss == 0
    assert not features.grad.any()


def test_a_short_batch_lowers_k():
    features = torch.randn(6, 4)
    assert nk.lid_regularizer(features) == nk.lid_regularizer(features, 5)


def test_the_target_must_be_positive():
    with pytest.raises(ValueError, match="target must be positive"):
        nk.lid_regularizer(torch.randn(6, 4), target=0)
