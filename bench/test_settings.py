"""What choosing C and σ adds to a step, and the host time of the Group's bookkeeping."""

import copy
import gc
import time

import pytest
import torch
from torch import nn

import ndsgd_kernels as nk
from bench.step_models import classifying, mlp, small_cnn
from bench.test_step import sgd, stepper
from ndsgd_kernels.clipping import backward
from ndsgd_kernels.clipping.step import noise, stepping, tuner
from ndsgd_kernels.clipping.step.witness import PERIOD


def steps(model, loss, **settings):
    """As many steps as hold one that the tuner watches."""
    gc.collect()  # or the clippers of earlier cases would look at every backward too
    model = copy.deepcopy(model)
    optimizer = sgd(model)
    nk.attach(model, optimizer, **settings)
    step = stepper(model, optimizer, loss)
    for _ in range(tuner.WARM_UP):
        step()
    return lambda: [step() for _ in range(PERIOD)]


@pytest.mark.parametrize("stage", ["before the turn", "after it"])
@pytest.mark.parametrize("build", [mlp, small_cnn], ids=lambda build: build.__name__)
def test_chosen_settings(race, build, stage, monkeypatch):
    model, loss = build()
    has_turned = stage == "after it"
    monkeypatch.setattr(tuner, "has_turned", lambda now: (now.updates > 0) & has_turned)
    given = steps(model, loss, max_grad_norm=1.0, sigma=0.01 * has_turned)
    race("chosen settings", steps(model, loss), {"given": given}, budget=2.0)


@pytest.mark.parametrize("settings", [{"max_grad_norm": 1.0, "sigma": 0.01}, {}], ids=str)
def test_host_time_of_300_parameters(settings, monkeypatch, capsys):
    """The time in the Group's code, less the analysis, the passes and the noise kernel."""
    spent = []

    def count(owner, name, sign):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent.append(sign * (time.perf_counter() - start))
            return result

        monkeypatch.setattr(owner, name, timed)

    for name in ("claim", "backward"):
        count(backward.ClippedBackward, name, 1)
    for name in ("before_step", "after_step"):
        count(stepping, name, 1)
    for name in ("__init__", "squared_norms", "deliver"):
        count(backward.BatchGradients, name, -1)
    count(noise, "add_noise", -1)
    layers = [each for _ in range(75) for each in (nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU())]
    batch = torch.randn(32, 16), torch.randint(16, (32,))
    run = steps(*classifying(nn.Sequential(*layers), batch), **settings)
    spent.clear()
    for _ in range(10):
        run()
    with capsys.disabled():
        print(f"\n{settings}: {sum(spent) / (10 * PERIOD) * 1e3:.2f} ms a step")
