"""The noise that `step()` adds, its schedules, and resuming."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth, zoo


def wide_model():
    return nn.Sequential(nn.Linear(200, 200, bias=False), nn.Linear(200, 200, bias=False))


def noise_of_step(model, optimizer, batch=4):
    """The loss is flat, so the gradients after the step are the noise."""
    optimizer.zero_grad()
    (0 * model(torch.randn(batch, 200)).sum()).backward()
    optimizer.step()
    return [p.grad.clone() for p in model.parameters()]


@pytest.mark.parametrize(
    ("options", "batch", "deviations"),
    [
        ({"sigma": 0.5}, 4, [0.25, 0.25]),
        ({"sigma": 0.5, "loss_reduction": "sum"}, 4, [1, 1]),
        ({"sigma": 0.5, "loss_scale": 0.1}, 4, [0.25, 0.25]),
        ({"sigma": {"0": 0.2, "": 0}}, 4, [0.1, 0]),
        ({"sigma": 0.5, "expected_group_size": 10}, 4, [0.1, 0.1]),
        ({"sigma": 0.5, "expected_group_size": 10}, 0, [0, 0]),
        ({"noise_multiplier": 2}, 4, [1.5, 1.5]),
        ({"noise_multiplier": 2, "expected_group_size": 10}, 0, [0.6, 0.6]),
        ({"noise_multiplier": 2, "max_grad_norm": {"0": 3, "1.weight": 4}}, 4, [2.5, 2.5]),
    ],
)
def test_deviation(options, batch, deviations):
    model = wide_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    nk.attach(model, optimizer, **{"max_grad_norm": 3} | options)
    for noise, deviation in zip(noise_of_step(model, optimizer, batch), deviations, strict=True):
        assert noise.square().mean().sqrt().item() == pytest.approx(deviation, rel=0.015)


def test_noise_is_fresh_and_leaves_torchs_generator_alone():
    model = wide_model()
    optimizer, _ = truth.attached(model, 1, 0.01)
    draws = [noise.flatten() for _ in range(2) for noise in noise_of_step(model, optimizer)]
    assert (torch.corrcoef(torch.stack(draws)) - torch.eye(4)).abs().max() < 0.02
    model(torch.ones(2, 200)).sum().backward()
    state = torch.get_rng_state()
    optimizer.step()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_seed_decides():
    def draw(torch_seed, seed=None):
        torch.manual_seed(torch_seed)
        model = wide_model()
        return noise_of_step(model, truth.attached(model, 1, 1, seed=seed)[0])[0]

    assert torch.equal(draw(1), draw(1))
    assert torch.equal(draw(1, seed=5), draw(2, seed=5))
    assert not torch.equal(draw(1), draw(2))


def test_noise_is_added_once_and_only_where_there_is_gradient():
    model = zoo.between(lambda m, x: x, unused=zoo.square())
    optimizer, _ = truth.attached(model, 1, 1)
    model.unused.bias.grad = torch.zeros(zoo.WIDTH)
    model(zoo.sequences(3)).mean().backward()
    optimizer.step()
    once = model.head.weight.grad.clone()
    optimizer.step()
    assert torch.equal(model.head.weight.grad, once)
    assert model.unused.weight.grad is None
    assert not model.unused.bias.grad.any()


def test_a_closure_gets_the_same_step():
    results = []
    for uses_closure in (False, True):
        torch.manual_seed(0)
        model, x, y = zoo.build("perceptron", 5)
        optimizer, _ = truth.attached(model, 0.3, 0.1)

        def closure(model=model, x=x, y=y):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()

        for _ in range(2):
            optimizer.step(closure if uses_closure else closure())
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Subclassed(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [torch.optim.SGD, Subclassed])
def test_any_optimizer_that_steps_adds_the_noise_once(kind):
    model = wide_model()
    _, clipper = truth.attached(model, 1, 0.5)
    noise = noise_of_step(model, kind(model.parameters(), lr=0))[0]
    assert noise.std().item() == pytest.approx(0.25, rel=0.015)
    assert clipper.steps == 1


def test_sparse_adam_cannot_take_noise():
    model = nn.Embedding(5, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    nk.attach(model, optimizer, 1, 0.1)
    model(torch.arange(3)).mean().backward()
    with pytest.raises(nk.ClippingError, match="weight dense"):
        optimizer.step()


def test_schedules_follow_the_steps():
    model = wide_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    clipper = nk.attach(model, optimizer, lambda step: 0.01 / (1 + step), nk.annealed_sigma(0.3))
    for step in range(3):
        assert clipper.steps == step
        optimizer.zero_grad()
        model(torch.randn(1, 200)).sum().backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        assert norm.item() == pytest.approx(0.01 / (1 + step), rel=1e-4)
        deviation = noise_of_step(model, optimizer, batch=1)[0].std().item()
        assert deviation == pytest.approx(math.sqrt(0.3 / (1 + step) ** 0.55), rel=0.015)


def test_state_dict_resumes_bit_for_bit():
    model, x, y = zoo.build("self-attention", 5)

    def train(model, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    optimizer, clipper = truth.attached(model, 1.0, nk.annealed_sigma(0.01))
    train(model, optimizer, 2)
    clipper.max_grad_norm = {"head": 0.1, "": 0.2}
    resumed, file = copy.deepcopy(model), io.BytesIO()
    torch.save(clipper.state_dict(), file)
    train(model, optimizer, 2)

    optimizer, clipper = truth.attached(resumed, 1.0, nk.annealed_sigma(0.01), seed=123)
    clipper.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(resumed, optimizer, 2)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="version 3"):
        clipper.load_state_dict(clipper.state_dict() | {"version": 3})


def test_clippers_draw_independent_noise_and_a_rerun_repeats_it():
    def run():
        torch.manual_seed(0)
        model = wide_model()
        models = [model, copy.deepcopy(model)]
        attached = [truth.attached(each, 1, 1) for each in models]
        attached[0][1].detach()
        attached[0] = truth.attached(model, 1, 1)
        draws = [noise_of_step(m, pair[0])[0] for m, pair in zip(models, attached, strict=True)]
        attached[0][1].detach()
        for each in (model, wide_model()):
            draws.append(noise_of_step(each, truth.attached(each, 1, 1)[0])[0])
        return torch.stack(draws).flatten(1)

    draws = run()
    assert (torch.corrcoef(draws) - torch.eye(4)).abs().max() < 0.02
    assert torch.equal(run(), draws)


def test_an_optimizer_over_master_copies_is_refused():
    model, x, y = zoo.build("perceptron", 5)
    masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    with pytest.raises(nk.ClippingError, match="Master copies"):
        nk.attach(model, optimizer, 1, 0.1)
    truth.attached(model, 1, 0.1)

    def step(copies_back):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.clone()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master.data if copies_back else parameter.data)

    step(False)  # as a twin network's optimizer would
    step(True)
    with pytest.raises(nk.ClippingError, match="master copies"):
        step(True)


def test_an_optimizer_that_steps_from_a_gradient_hook_is_told_so():
    model, x, y = zoo.build("perceptron", 5)
    optimizers = {p: torch.optim.SGD([p]) for p in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    nk.attach(model, list(optimizers.values()), 1, 0.1)
    with pytest.raises(nk.ClippingError, match=r"from inside backward\(\)"):
        F.cross_entropy(model(x), y).backward()
    # The failed backward leaves nothing behind that another model's optimizer could trip over.
    torch.optim.SGD(zoo.build("perceptron", 1)[0].parameters()).step()
