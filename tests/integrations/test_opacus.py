"""At the same max_grad_norm and noise_multiplier, the gradient that Opacus gives."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth

opacus = pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def convolutional():
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 100)
    return nn.Sequential(*layers), torch.randn(12, 3, 8, 8), torch.randint(100, (12,))


def tokens():
    layers = nn.Embedding(30, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Flatten(), nn.Linear(40, 3)
    return nn.Sequential(*layers), torch.randint(30, (12, 5)), torch.randint(3, (12,))


def gradient(model, optimizer, x, y, reduction):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y, reduction=reduction).backward()
    optimizer.step()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def theirs(model, x, y, bound, multiplier, expected=None, reduction="mean"):
    model = opacus.GradSampleModule(copy.deepcopy(model), loss_reduction=reduction)
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(model.parameters(), 0),
        noise_multiplier=multiplier,
        max_grad_norm=bound,
        expected_batch_size=expected or len(x),
        loss_reduction=reduction,
    )
    return gradient(model, optimizer, x, y, reduction)


def ours(model, x, y, bound, multiplier, expected=None, reduction="mean"):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    options = {"expected_group_size": expected, "loss_reduction": reduction}
    nk.attach(model, optimizer, max_grad_norm=bound, noise_multiplier=multiplier, **options)
    return gradient(model, optimizer, x, y, reduction)


divisors = pytest.mark.parametrize("options", [{}, {"expected": 20}, {"reduction": "sum"}], ids=str)


@divisors
@pytest.mark.parametrize("build", [convolutional, tokens])
def test_the_clipped_gradient_is_the_same(build, options):
    case = build()
    bound = truth.norms_of(truth.classifier_gradients(*case)).median().item()
    torch.testing.assert_close(ours(*case, bound, 0, **options), theirs(*case, bound, 0, **options))


@divisors
def test_the_noise_has_the_same_distribution(options):
    stats = pytest.importorskip("scipy.stats")
    case = convolutional()
    mine, other = (
        side(*case, 0.7, 1.3, **options) - side(*case, 0.7, 0, **options) for side in (ours, theirs)
    )
    # Over these 29,000 draws, the ratio has a standard error of 0.6%.
    assert (mine.std() / other.std()).item() == pytest.approx(1, abs=0.02)
    assert stats.ks_2samp(mine, other).pvalue > 0.001
