import pytest
import torch
from torch import nn

from ndsgd_kernels.train.config import MODELS, PRESETS, Config
from ndsgd_kernels.train.models import Standardize, build_model


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 5, 3)])
def test_every_model_takes_any_image(name, shape):
    model, x = build_model(name, shape, 7), torch.randn(2, *shape)
    assert model(x).shape == (2, 7)
    assert model[:-1](x).ndim == 2
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("name", "kinds", "depth"), [("cnn9", nn.Conv2d, 9), ("resnet44", nn.Conv2d | nn.Linear, 44)]
)
def test_depths(name, kinds, depth):
    assert sum(isinstance(m, kinds) for m in build_model(name, (3, 32, 32), 10).modules()) == depth


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_presets_are_valid(preset):
    assert Config(**preset).model in MODELS


def test_standardize_evens_out_units_but_spares_a_rare_feature():
    x = torch.rand(1000, 4) * torch.tensor([1e-6, 1e6, 0, 0]) + torch.tensor([0, 0, 5, 0])
    x[0, 3] = 1
    (layer := Standardize([4])).fit(x)
    deviations = layer(x).std(0)
    assert float(deviations[0] / deviations[1]) == pytest.approx(1, abs=0.1)
    assert layer(x).abs().max() < 6
