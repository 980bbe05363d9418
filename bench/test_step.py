"""A whole clipped and noised step, beside the same model's plain step and Opacus's.

Set NDSGD_PEERS=0 to leave Opacus out while profiling.
"""

import itertools
import os
import statistics
import warnings

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import ndsgd_kernels as nk
from bench.library_models import LIBRARY_MODELS
from bench.step_models import ONE_PASS, TWO_PASS, loss_of
from bench.structured_models import STRUCTURED, node_classification

BOUND, NOISE_MULTIPLIER = 1.0, 0.1
BUDGET = float(os.environ.get("NDSGD_SECONDS", 6))  # for each model
ENGINE = torch.autograd.graph._engine_run_backward


def stepper(model, optimizer, loss, *criterion):
    def step():
        optimizer.zero_grad()
        loss(model, *criterion).backward()
        optimizer.step()

    return step


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-4)


def without_clipper(step):
    """A clipper skims every backward in the process, which the peers are not to pay for."""

    def run():
        ours, torch.autograd._engine_run_backward = torch.autograd._engine_run_backward, ENGINE
        step()
        torch.autograd._engine_run_backward = ours

    return run


def plain_step(model, loss):
    return without_clipper(stepper(model, sgd(model), loss))


def clipped_step(model, loss):
    optimizer = sgd(model)
    nk.attach(model, optimizer, BOUND, noise_multiplier=NOISE_MULTIPLIER)
    return stepper(model, optimizer, loss)


def opacus_step(model, loss, mode):
    """Opacus's step, or None if it refuses the model."""
    from opacus import PrivacyEngine

    try:
        wrapped, optimizer, *rest = PrivacyEngine().make_private(
            module=model,
            optimizer=sgd(model),
            criterion=torch.nn.CrossEntropyLoss(),
            data_loader=torch.utils.data.DataLoader(loss.samples, batch_size=len(loss.samples)),
            noise_multiplier=NOISE_MULTIPLIER,
            max_grad_norm=BOUND,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )

        def ghost_loss(logits, y):
            if logits.ndim == 2:
                return rest[0](logits, y)
            return rest[0](logits.flatten(0, 1), y.flatten(), shape=logits.shape)

        step = stepper(wrapped, optimizer, loss, ghost_loss if mode == "ghost" else loss_of)
        step()
    except Exception as error:
        print(f"Opacus {mode}: {type(error).__name__}: {str(error)[:200]}")
        return None
    return without_clipper(step)


def peak_bytes(step, model):
    """The most that tensors take during a step that starts without gradients, weights included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) + sum(p.nbytes for p in model.parameters())


def built(build):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, loss = build()
    return model.train(), loss


TABLES = {
    "clipped step": ONE_PASS,
    "clipped step with a second pass": TWO_PASS,
    "clipped step of other structures": STRUCTURED,
    "clipped step where samples mix": [node_classification],
    "clipped step of library models": LIBRARY_MODELS,
}


@pytest.mark.parametrize(
    ("table", "build"),
    [pytest.param(t, build, id=build.__name__) for t, builds in TABLES.items() for build in builds],
)
def test_step(race, table, build):
    (model, loss), plain = built(build), built(build)
    ours, peers = clipped_step(model, loss), {"plain": plain_step(*plain)}
    memory = peak_bytes(ours, model) / peak_bytes(peers["plain"], model)
    if os.environ.get("NDSGD_PEERS") != "0" and build in ONE_PASS:
        modes = {f"opacus-{mode}": opacus_step(*built(build), mode) for mode in ("hooks", "ghost")}
        peers |= {name: step for name, step in modes.items() if step}

    def note(seconds):
        return f"| over plain: time {seconds['ours'] / seconds['plain']:.2f}x, memory {memory:.2f}x"

    # Means, since a median hides the garbage collector's pauses.
    race(table, ours, peers, BUDGET, note=note, average=statistics.fmean)
