"""A version 1 `Clipper.state_dict()`, as release 0.1.0 wrote it, opens whole and resumes.

To write clipper.pt again, run this file with that release on the path.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

import ndsgd_kernels as nk

FILE = Path(__file__).with_name("clipper.pt")
SETTINGS = {
    "flat": {"max_grad_norm": 0.5, "sigma": 0.1, "loss_scale": 0.5},
    "by layer": {
        "max_grad_norm": {"0": 0.2, "": 0.4},
        "noise_multiplier": 0.3,
        "loss_scale": 0.5,
        "expected_group_size": 7,
    },
}
STOPS = [4, 5]  # in backwards, of which a step takes two


def build(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.125)
    return model, optimizer, nk.attach(model, optimizer, **settings)


def train(model, optimizer, backwards):
    for number in backwards:
        x = torch.randn(2 + number % 2, 3, generator=torch.Generator().manual_seed(number))
        (model(x).square().mean() / 2).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()


def resumed(saved):
    model, optimizer, clipper = build()
    model.load_state_dict(saved["model"])
    for parameter, grad in zip(model.parameters(), saved["grads"], strict=True):
        parameter.grad = None if grad is None else grad.clone()
    clipper.load_state_dict(saved["clipper"])
    return model, optimizer, clipper


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("name", SETTINGS)
def test_it_opens_whole_and_resumes(name, stop):
    saved = torch.load(FILE, weights_only=True)[name][stop]
    assert saved["clipper"]["version"] == 1
    model, optimizer, clipper = resumed(saved)
    state, old = clipper.state_dict(), saved["clipper"]
    assert old["group"].items() <= state["group"].items()
    assert all(state[key] == old[key] for key in ("seed", "steps", "settings"))
    train(model, optimizer, range(stop, 8))
    # The kernels may round differently on another processor; the noise is far larger than that.
    torch.testing.assert_close(model.state_dict(), saved["end"], rtol=0, atol=1e-6)

    again, optimizer, _ = resumed(saved | {"clipper": state})
    train(again, optimizer, range(stop, 8))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def write(settings, stop):
    model, optimizer, clipper = build(**settings)
    train(model, optimizer, range(stop))
    saved = {
        "clipper": clipper.state_dict(),
        "model": {key: value.clone() for key, value in model.state_dict().items()},
        "grads": [None if p.grad is None else p.grad.clone() for p in model.parameters()],
    }
    train(model, optimizer, range(stop, 8))
    return saved | {"end": model.state_dict()}


if __name__ == "__main__":
    torch.save({n: {stop: write(s, stop) for stop in STOPS} for n, s in SETTINGS.items()}, FILE)
