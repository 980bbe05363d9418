"""methods.pt holds the methods' states as 0.1.0 wrote them, for Blobs(samples=600)."""

from pathlib import Path

import pytest
import torch

import ndsgd_kernels as nk
from tests.noisy_labels.blobs import CLASSES, Blobs

STATES = torch.load(Path(__file__).with_name("methods.pt"), weights_only=True)
METHODS = {
    "Auto": lambda p: nk.Auto(p.model, p.optimizer, p.labels, 12),
    "D2L": lambda p: nk.D2L(p.model, p.optimizer, "1", 12),
    "LimitedGD": lambda p: nk.LimitedGD(p.model, p.labels, CLASSES),
    "LabelAudit": lambda p: nk.LabelAudit(p.labels, CLASSES),
}


@pytest.mark.parametrize("name", STATES)
def test_a_state_opens_whole(name):
    method = METHODS[name.split()[0]](Blobs(samples=600))
    method.load_state_dict(STATES[name])
    state = method.state_dict() | {"version": 1}
    torch.testing.assert_close({k: state[k] for k in STATES[name]}, STATES[name], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["Auto before the turn", "Auto after the turn"])
def test_auto_goes_on(name):
    problem = Blobs(samples=600)
    problem.model.load_state_dict(STATES[name]["average"]["values"])
    auto = METHODS["Auto"](problem)
    auto.load_state_dict(STATES[name])
    while auto.epoch < 12:
        problem.epoch(auto.loss)
        auto.end_epoch(problem.loader)
    assert (auto.targets.argmax(1) == problem.clean).float().mean() > 0.85
