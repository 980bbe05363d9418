import io

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk
from tests.noisy_labels.blobs import CLASSES, Blobs

EPOCHS = 25


def run(problem, auto, epochs):
    for _ in range(epochs):
        problem.epoch(auto.loss)
        auto.end_epoch(problem.loader)


def started(problem, epochs=EPOCHS):
    return nk.Auto(problem.model, problem.optimizer, problem.labels, epochs)


def cross_entropy_accuracies(problem):
    accuracies = []
    for _ in range(EPOCHS):
        problem.epoch(lambda logits, index: F.cross_entropy(logits, problem.labels[index]))
        accuracies.append(problem.accuracy())
    return accuracies


@pytest.mark.parametrize(("kind", "rate"), [("symmetric", 0.2), ("symmetric", 0.5), ("pair", 0.35)])
def test_the_last_epoch_beats_the_best_of_cross_entropy(kind, rate):
    problem = Blobs(kind, rate)
    run(problem, auto := started(problem), EPOCHS)
    assert problem.accuracy() >= max(cross_entropy_accuracies(Blobs(kind, rate)))
    assert auto.noise_rate == pytest.approx(rate, abs=0.1)
    torch.testing.assert_close(
        auto.noise_matrix, nk.noise_matrix(kind, CLASSES, rate).float(), atol=0.12, rtol=0
    )


def test_clean_labels_are_kept():
    problem = Blobs(rate=0)
    run(problem, auto := started(problem), EPOCHS)
    assert auto.targets is None
    assert problem.accuracy() >= cross_entropy_accuracies(Blobs(rate=0))[-1] - 0.005


@pytest.mark.parametrize("epochs", [1, 2, 3, 8])
def test_a_model_that_is_still_learning_keeps_the_labels(epochs):
    problem = Blobs()
    problem.optimizer.param_groups[0]["lr"] = 3e-4
    run(problem, auto := started(problem, epochs), epochs)
    assert (auto.targets, auto.noise_rate) == (None, None)


def test_a_model_that_learnt_nothing_keeps_the_labels():
    problem = Blobs(rate=0.8)
    run(problem, auto := started(problem), EPOCHS)
    assert auto.targets is None


def test_held_out_samples_give_no_gradient_until_the_turn():
    problem = Blobs()
    auto = started(problem, epochs=3)
    logits = torch.randn(1200, CLASSES, requires_grad=True)

    def trained():
        return torch.autograd.grad(auto.loss(logits, torch.arange(1200)), logits)[0].any(1)

    assert torch.equal(trained(), ~auto.held_out)
    run(problem, auto, 2)
    assert trained().all()


@pytest.mark.parametrize("stop", [1, 7])
def test_state_resumes_bit_for_bit(stop):
    whole, broken, resumed = Blobs(), Blobs(), Blobs()
    run(whole, started(whole, 10), 10)
    run(broken, auto := started(broken, 10), stop)
    torch.save(
        [p.state_dict() for p in (broken.model, broken.optimizer, auto)], file := io.BytesIO()
    )
    auto = started(resumed, 10)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip((resumed.model, resumed.optimizer, auto), states, strict=True):
        part.load_state_dict(state)
    run(resumed, auto, 10 - stop)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_shuffled_loader_that_drops_its_last_batch():
    problem = Blobs()
    dataset = nk.Indexed(TensorDataset(problem.x, problem.labels))
    problem.loader = DataLoader(dataset, batch_size=130, shuffle=True, drop_last=True)
    run(problem, started(problem, 10), 10)
    assert problem.accuracy() > 0.9


def test_misuse_is_named():
    problem = Blobs()
    auto = started(problem, epochs=3)
    with pytest.raises(RuntimeError, match="no step"):
        auto.end_epoch(problem.loader)
    problem.epoch(auto.loss)
    with pytest.raises(ValueError, match="Indexed"):
        auto.end_epoch([(problem.x, problem.labels)])
    run(problem, auto, 3)
    with pytest.raises(RuntimeError, match="more than epochs=3"):
        auto.end_epoch(problem.loader)
