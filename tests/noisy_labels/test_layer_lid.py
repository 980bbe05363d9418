import math

import pytest
import torch
from torch import nn

import ndsgd_kernels as nk


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.unused = nn.Linear(5, 12), nn.Identity()

    def forward(self, inputs, labels=None):
        return {"logits": self.body(inputs).relu_()}


def hill(rows, k=20):
    distances = torch.cdist(rows.double(), rows.double()).sort().values[..., 1 : k + 1]
    return (-k / (distances / distances[..., -1:]).log().sum(-1)).mean().item()


@pytest.mark.parametrize("loader_batch", [7, 128, 2000])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: [x, None],
        lambda x: {"inputs": x, "labels": x, "index": x},
        lambda x: ({"inputs": x}, None),
    ],
    ids=["tensor", "pair", "dict", "dict in a pair"],
)
def test_any_loader_gives_ten_sets_of_128(wrap, loader_batch):
    model, x = Net(), torch.randn(1500, 5)
    measured = nk.layer_lid(model, "body", map(wrap, x.split(loader_batch)))
    assert measured == pytest.approx(hill(model.body(x[:1280]).view(10, 128, 12)), rel=1e-4)


def test_forward_says_how_to_call_the_model():
    model, x = Net(), torch.randn(128, 5)
    measured = nk.layer_lid(model, "body", [{"a": x}], forward=lambda m, batch: m(batch["a"]))
    assert measured == pytest.approx(hill(model.body(x)), rel=1e-4)


def test_a_small_set_of_feature_maps():
    x = torch.randn(10, 2, 3, 3)
    assert nk.layer_lid(nn.Identity(), "", [x]) == pytest.approx(hill(x.flatten(1), 9), rel=1e-4)


def test_a_model_compiled_before_the_measurement():
    model, x = Net(), torch.randn(128, 5)
    compiled = torch.compile(model, backend="eager").eval()
    with torch.no_grad():
        compiled(x)
    assert nk.layer_lid(compiled, "body", [x]) == nk.layer_lid(model, "body", [x])


def test_rows_without_an_estimate_are_skipped():
    x = torch.randn(128, 4)
    assert nk.layer_lid(nn.Identity(), "", [x, torch.ones_like(x)]) == pytest.approx(
        hill(x), rel=1e-4
    )
    assert math.isnan(nk.layer_lid(nn.Identity(), "", [torch.ones_like(x)]))


@pytest.mark.parametrize(
    ("layer", "loader", "message"),
    [
        ("unused", [torch.ones(9, 5)], "not called"),
        ("body", [], "at least 3 samples"),
        ("body", [torch.ones(9, 2, 5), torch.ones(9, 3, 5)], "changes size"),
    ],
)
def test_errors_leave_a_plain_model(layer, loader, message):
    model = Net()
    with pytest.raises(ValueError, match=message):
        nk.layer_lid(model, layer, loader)
    assert model.training
    assert not any(module._forward_hooks for module in model.modules())
