"""A whole clipped and noised step, beside the same model's plain step and Opacus's.

Set NDSGD_PEERS=0 to leave Opacus out while profiling.
"""

import copy
import itertools
import os
import warnings

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import ndsgd_kernels as nk
from bench.step_models import ONE_PASS, TWO_PASS, loss_of, mlp, small_cnn

BOUND, NOISE_MULTIPLIER = 1.0, 0.1
ENGINE = torch.autograd.graph._engine_run_backward


def stepper(model, optimizer, batch, criterion=loss_of):
    x, y = batch

    def step():
        optimizer.zero_grad()
        criterion(model(x), y).backward()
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


def plain_step(model, batch):
    model = copy.deepcopy(model)
    return without_clipper(stepper(model, sgd(model), batch))


def clipped_step(model, batch):
    model = copy.deepcopy(model)
    optimizer = sgd(model)
    nk.attach(model, optimizer, BOUND, noise_multiplier=NOISE_MULTIPLIER)
    return stepper(model, optimizer, batch)


def opacus_step(model, batch, mode):
    """Opacus's step, or None if it refuses the model."""
    from opacus import PrivacyEngine

    model = copy.deepcopy(model)
    try:
        wrapped, optimizer, *rest = PrivacyEngine().make_private(
            module=model,
            optimizer=sgd(model),
            criterion=torch.nn.CrossEntropyLoss(),
            data_loader=torch.utils.data.DataLoader(batch[0], batch_size=len(batch[0])),
            noise_multiplier=NOISE_MULTIPLIER,
            max_grad_norm=BOUND,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )

        def ghost_loss(logits, y):
            if logits.ndim == 2:
                return rest[0](logits, y)
            return rest[0](logits.flatten(0, 1), y.flatten(), shape=logits.shape)

        step = stepper(wrapped, optimizer, batch, ghost_loss if mode == "ghost" else loss_of)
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


@pytest.mark.parametrize("build", ONE_PASS + TWO_PASS, ids=lambda build: build.__name__)
def test_step(race, build):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, batch = build()
    model.train()
    ours, peers = clipped_step(model, batch), {"plain": plain_step(model, batch)}
    memory = peak_bytes(ours, model) / peak_bytes(peers["plain"], model)
    if os.environ.get("NDSGD_PEERS") != "0":
        modes = {f"opacus-{mode}": opacus_step(model, batch, mode) for mode in ("hooks", "ghost")}
        peers |= {name: step for name, step in modes.items() if step}

    def note(seconds):
        return f"| over plain: time {seconds['ours'] / seconds['plain']:.2f}x, memory {memory:.2f}x"

    table = "clipped step" if build in ONE_PASS else "clipped step with a second pass"
    race(table, ours, peers, budget=6.0, note=note)


@pytest.mark.parametrize("build", [mlp, small_cnn], ids=lambda build: build.__name__)
def test_compiled_step(race, build):
    model, batch = build()
    ours, compiled = copy.deepcopy(model), torch.compile(copy.deepcopy(model))
    nk.attach(ours, optimizer := sgd(ours), BOUND, noise_multiplier=NOISE_MULTIPLIER)
    peers = {
        "plain": plain_step(model, batch),
        "plain-compiled": without_clipper(stepper(compiled, sgd(compiled), batch)),
    }
    race("clipped step of a compiled model", stepper(torch.compile(ours), optimizer, batch), peers)
