"""The states of the methods and the monitor, as release 0.1.0 wrote them, open whole and resume.

To write states.pt again, run this file with that release on the path.
"""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk

FILE = Path(__file__).with_name("states.pt")
NAMES = ["Auto", "D2L", "LabelAudit", "LIDMonitor", "LimitedGD"]
EPOCHS = 12
STOPS = [3, 10]  # one epoch before the turns of Auto and D2L, and one after


class Run:
    def __init__(self, name):
        torch.manual_seed(0)
        self.true_labels = torch.arange(900) % 3
        self.x = torch.randn(900, 16) + 4 * F.one_hot(self.true_labels, 16)
        self.labels = torch.where(
            torch.arange(900) < 405, torch.randperm(900) % 3, self.true_labels
        )
        self.loader = DataLoader(nk.Indexed(TensorDataset(self.x, self.labels)), batch_size=180)
        self.model = model = nn.Sequential(nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 3))
        self.optimizer = optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.8)
        self.name = name
        self.tool = {
            "Auto": lambda: nk.Auto(model, optimizer, self.labels, EPOCHS),
            "D2L": lambda: nk.D2L(model, optimizer, "1", EPOCHS, window=2, warmup=3),
            "LabelAudit": lambda: nk.LabelAudit(self.labels, 3),
            "LIDMonitor": lambda: nk.LIDMonitor(model, ["1"], every=2),
            "LimitedGD": lambda: nk.LimitedGD(model, self.labels, 3),
        }[name]()
        self.parts = {"model": model, "optimizer": optimizer, "tool": self.tool}

    def loss(self, logits, y, index):
        if self.name in ("Auto", "D2L"):
            return self.tool.loss(logits, index if self.name == "Auto" else y)
        if self.name == "LabelAudit":
            self.tool.record(logits, index)
        return F.cross_entropy(logits, self.tool.labels[index] if self.name == "LimitedGD" else y)

    def train(self, epochs):
        for _ in range(epochs):
            for x, y, index in self.loader:
                self.optimizer.zero_grad()
                self.loss(self.model(x), y, index).backward()
                self.optimizer.step()
            if self.name == "LabelAudit":
                self.tool.end_epoch()
            elif self.name != "LIDMonitor":
                self.tool.end_epoch(self.loader)
        return self

    def state(self):
        return copy.deepcopy({key: part.state_dict() for key, part in self.parts.items()})

    def load(self, state):
        for key, part in self.parts.items():
            part.load_state_dict(copy.deepcopy(state[key]))
        return self


def assert_holds(state, released, tolerance):
    """A later format may add keys, but must keep every value."""
    kept = {key: value for key, value in released.items() if key != "version"}
    now = {key: state[key] for key in kept}
    torch.testing.assert_close(now, kept, rtol=tolerance, atol=tolerance)


def released(name):
    return torch.load(FILE, weights_only=True)[name]


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("name", NAMES)
def test_it_opens_whole(name, stop):
    saved = released(name)[stop]
    assert saved["tool"]["version"] == 1
    if "turning_point" in saved["tool"]:
        assert (saved["tool"]["turning_point"] is None) == (stop == STOPS[0])
    assert_holds(Run(name).load(saved).tool.state_dict(), saved["tool"], 0)


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("name", [name for name in NAMES if name != "Auto"])
def test_it_ends_as_the_release_did(name, stop):
    saved = released(name)
    end = Run(name).load(saved[stop]).train(EPOCHS - stop).state()
    for key in ("model", "tool"):
        assert_holds(end[key], saved[EPOCHS][key], 1e-3)


@pytest.mark.parametrize("stop", STOPS)
def test_auto_goes_on_to_correct_the_labels(stop):
    """Its rules have changed since, so it need not end with the release's weights."""
    run = Run("Auto").load(released("Auto")[stop]).train(EPOCHS - stop)
    wrong = run.labels != run.true_labels
    assert (run.tool.targets.argmax(1) == run.true_labels)[wrong].float().mean() > 0.8
    assert (run.model(run.x).argmax(1) == run.true_labels)[wrong].float().mean() > 0.8


if __name__ == "__main__":
    torch.save({n: {e: Run(n).train(e).state() for e in [*STOPS, EPOCHS]} for n in NAMES}, FILE)
