"""`attach` with no settings, or with only one."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk
from ndsgd_kernels.clipping.step import loss_graph, tuner
from tests.clipping import truth, zoo

CLASSES = 4


def blobs(count, wrong=0.0):
    generator = torch.Generator().manual_seed(count)
    y = torch.arange(count) % CLASSES
    x = torch.randn(count, 32, generator=generator) + 3 * F.one_hot(y, 32)
    return x, nk.corrupt_labels(y, nk.noise_matrix("symmetric", CLASSES, wrong), generator)


def network(dropout=0.0):
    torch.manual_seed(0)
    hidden = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(*hidden, nn.Linear(64, CLASSES))


def train(model, optimizer, x, y, steps, batch=128, jitter=0.0):
    for step in steps:
        rows = torch.arange(step * batch, (step + 1) * batch) % len(x)
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows] + jitter * step), y[rows]).backward()
        optimizer.step()


def turn_after(monkeypatch, updates):
    monkeypatch.setattr(tuner, "has_turned", lambda now: now.updates >= updates)


def still(model, *settings, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    return optimizer, nk.attach(model, optimizer, *settings, **options)


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("wrong", [0.0, 0.35])
def test_it_keeps_what_plain_training_loses_to_wrong_labels(wrong):
    (x, y), (x_test, y_test) = blobs(1024, wrong), blobs(2000)
    accuracies = []
    for is_attached in (False, True):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
        clipper = nk.attach(model, optimizer) if is_attached else None
        train(model, optimizer, x, y, range(280))
        accuracies.append((model(x_test).argmax(1) == y_test).float().mean().item())
    plain, ours = accuracies
    assert ours > plain + (0.15 if wrong else -0.01)
    assert (clipper.turning_point is not None) == (clipper.sigma > 0) == bool(wrong)


def test_before_the_turn_a_step_is_the_clipped_mean_at_the_plain_length():
    model, x, y = zoo.build("perceptron", 16)
    grads = truth.classifier_gradients(model, x, y)
    norms = truth.norms_of(grads)
    optimizer, clipper = still(model)
    train(model, optimizer, x, y, [0], 16)
    truth.assert_gradients(model, truth.clipped_mean(grads, math.inf))
    train(model, optimizer, x, y, range(100), 16)
    bound = clipper.max_grad_norm
    assert bound == pytest.approx(0.4 * norms.square().sum().item() / norms.sum().item(), 1e-4)
    gain = norms.sum() / norms.clamp(max=bound).sum()
    gain = gain.clamp(max=2.5)
    wanted = {name: gain * grad for name, grad in truth.clipped_mean(grads, bound).items()}
    truth.assert_gradients(model, wanted, 1e-3)
    assert (clipper.sigma, clipper.turning_point) == (0, None)


@pytest.mark.parametrize(
    ("settings", "turns", "is_noised_at_first"),
    [({}, True, False), ({"max_grad_norm": 0.5}, True, False), ({"sigma": 0.01}, False, True)],
)
def test_the_noise_is_what_the_clipper_shows(settings, turns, is_noised_at_first, monkeypatch):
    turn_after(monkeypatch, 5 if turns else math.inf)
    model, (x, y) = network(), blobs(16)
    optimizer, clipper = still(model, **settings)
    for step in range(10):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        before = flat_gradient(model)
        optimizer.step()
        noise = flat_gradient(model) - before
        assert noise.std().item() == pytest.approx(clipper.sigma / 4, rel=0.04)
        assert (clipper.sigma > 0) == (is_noised_at_first or step >= 4)
    assert clipper.turning_point == (5 if turns else None)
    assert clipper.max_grad_norm == settings.get("max_grad_norm", clipper.max_grad_norm)


def test_after_the_turn_the_bound_shrinks_and_misfits_count_less(monkeypatch):
    turn_after(monkeypatch, 5)
    model, (x, y) = network(), blobs(16)
    optimizer, clipper = still(model)
    train(model, optimizer, x, y, range(5), 16)
    at_turn = clipper.max_grad_norm
    train(model, optimizer, x, y, range(17), 16)
    assert clipper.max_grad_norm == pytest.approx(at_turn * (5 / 21) ** 1.5)
    lengths = (clipper.weights * clipper.norms)[clipper.norms.argsort()]
    assert (lengths.diff() < 0).all()
    clipper.load_state_dict(clipper.state_dict() | {"steps": 10_000})
    train(model, optimizer, x, y, [0], 16)
    assert clipper.max_grad_norm == pytest.approx(0.04 * at_turn)


def test_a_noise_multiplier_follows_the_chosen_bound():
    deviations = []
    for factor in (1, 100):
        model, (x, y) = network(), blobs(16)
        optimizer, _ = still(model, noise_multiplier=0.5, seed=0)
        (factor * F.cross_entropy(model(x), y)).backward()
        before = flat_gradient(model)
        optimizer.step()
        deviations.append((flat_gradient(model) - before).std().item())
    assert deviations[1] == pytest.approx(100 * deviations[0], rel=1e-3)


CLASS_WEIGHTS = torch.tensor([1.0, 12, 1, 3])


def by_sample(logits, y):
    return F.cross_entropy(logits, y, reduction="none")


def binary(logits, y, **options):
    return F.binary_cross_entropy_with_logits(logits[:, 0], (y == 1).float(), **options)


WEIGHTED_LOSSES = {
    "class weights": lambda out, y, w: F.cross_entropy(out, y, w),
    "soft targets": lambda out, y, w: F.cross_entropy(out, F.one_hot(y, 4).float(), w),
    "unreduced": lambda out, y, w: F.cross_entropy(out, y, w, reduction="none").mean(),
    "sample weights": lambda out, y, w: (by_sample(out, y) * w[y]).sum() / w[y].sum(),
    "dot product": lambda out, y, w: w[y] @ by_sample(out, y) / len(y),
    "divided": lambda out, y, w: 3 * (by_sample(out, y) / (1 / w[y])).mean(),
    "squared error": lambda out, y, w: ((out - y[:, None]).square() * w[y, None]).mean(),
    "binary": lambda out, y, w: binary(out, y, weight=w[y]),
}


@pytest.mark.parametrize("name", WEIGHTED_LOSSES)
@pytest.mark.parametrize("bound", [None, 0.05])
def test_weights_in_the_loss_keep_their_effect(name, bound):
    """Each sample is clipped just as it is without weights, so its weight passes through."""
    x, y = blobs(16)
    results = []
    for weights in (torch.ones(CLASSES), CLASS_WEIGHTS):
        model = network()
        optimizer, clipper = still(model, bound)
        for _ in range(2):
            optimizer.zero_grad()
            WEIGHTED_LOSSES[name](model(x), y, weights).backward()
            optimizer.step()
        lengths = clipper.weights * clipper.norms / weights[y]
        results.append(lengths / lengths.sum())
        assert clipper.clipped_share > 0.2
    torch.testing.assert_close(*results, rtol=1e-3, atol=0)


def test_positive_weights_smoothing_and_penalties_are_read():
    model, (x, y) = network(), blobs(8)

    def read(loss):
        with torch.no_grad():
            weights = loss_graph.loss_weights(
                loss, torch.ones(()), lambda _, __, w: w.reshape(8, -1).sum(1)
            )
        return None if weights is None else weights / weights[0]

    penalty = sum(p.square().sum() for p in model.parameters())
    found = read(binary(model(x), y, pos_weight=torch.tensor(5.0)) + 0.1 * penalty)
    torch.testing.assert_close(found, 1 + 4.0 * (y == 1))
    smoothed = 0.9 * CLASS_WEIGHTS[y] + 0.1 * CLASS_WEIGHTS.mean()
    found = read(F.cross_entropy(model(x), y, CLASS_WEIGHTS, label_smoothing=0.1))
    torch.testing.assert_close(found, smoothed / smoothed[0])
    assert read(F.cross_entropy(model(x), y) / 2 + penalty) is None


def test_features_are_read_before_dropout_and_inputs_at_the_first_layer():
    model, (x, y) = network(dropout=0.5), blobs(8)
    loss = F.cross_entropy(model(x), y)
    assert torch.equal(loss_graph.last_layer_input(loss), model[:4](x))
    assert torch.equal(loss_graph.first_layer_input(loss), x)


@pytest.mark.parametrize(("jitter", "repeats"), [(0.0, 9), (1e-3, 0)])
def test_only_inputs_that_come_again_unchanged_count_as_repeats(jitter, repeats):
    model, (x, y) = network(), blobs(128)
    optimizer, clipper = still(model)
    train(model, optimizer, x, y, range(80), 16, jitter)
    assert clipper.state_dict()["tuner"]["values"]["repeats"] == pytest.approx(repeats, abs=1)


def test_it_says_when_it_cannot_see_the_features():
    model = nn.Sequential(nn.LayerNorm(32))
    optimizer, _ = still(model)
    with pytest.warns(UserWarning, match="cannot see when"):
        train(model, optimizer, *blobs(8), range(9), 8)


def test_accumulated_batches_choose_what_one_batch_does():
    x, y = blobs(12)
    results = []
    for sizes in ([12], [2, 7, 3]):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        clipper = nk.attach(model, optimizer, loss_scale=1)
        for _ in range(10):
            optimizer.zero_grad()
            for rows in torch.arange(12).split(sizes):
                F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        results.append([clipper.max_grad_norm, clipper.group_norms(), *model.parameters()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("poison", [math.nan, math.inf, 0.0])
def test_a_step_that_says_nothing_leaves_the_choice_alone(poison):
    model, (x, y) = network(), blobs(16)
    optimizer, clipper = still(model)
    (poison * F.cross_entropy(model(x), y)).backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    model.load_state_dict(network().state_dict())
    train(model, optimizer, x, y, range(1), 16)
    norms = clipper.norms
    assert clipper.max_grad_norm == pytest.approx(0.4 * (norms @ norms / norms.sum()).item())


@pytest.mark.parametrize("stop", [3, 10, 21])
def test_it_resumes_bit_for_bit(stop, monkeypatch):
    turn_after(monkeypatch, 11)
    model, (x, y) = network(), blobs(96, 0.3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    whole = nk.attach(model, optimizer)
    train(model, optimizer, x, y, range(stop), 48)
    twin, file = copy.deepcopy(model), io.BytesIO()
    torch.save(whole.state_dict(), file)
    train(model, optimizer, x, y, range(stop, 26), 48)

    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    resumed = nk.attach(twin, optimizer)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(twin, optimizer, x, y, range(stop, 26), 48)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert resumed.state_dict()["tuner"]["values"] == whole.state_dict()["tuner"]["values"]
    assert resumed.turning_point == 17


def test_loss_weights_follow_the_samples_and_not_a_size():
    """As many time steps as samples come first, and the weights are the samples'."""
    x, weights = torch.randn(4, 4, 3), torch.tensor([1.0, 9.0, 0.1, 3.0])
    results = []
    for batch_dim, steps in enumerate([x, x.transpose(0, 1)]):
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        nk.attach(model, torch.optim.SGD(model.parameters()), batch_dim=batch_dim)
        (
            model(steps).square().sum(2) * (weights if batch_dim else weights[:, None])
        ).mean().backward()
        results.append(model.weight.grad)
    torch.testing.assert_close(*results)
