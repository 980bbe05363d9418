import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk
from ndsgd_kernels.noisy_labels import own_features, relabel
from tests.noisy_labels.blobs import CLASSES, Blobs

EPOCHS = 15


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
    assert auto.noise_rate == pytest.approx(rate, abs=0.05)
    torch.testing.assert_close(
        auto.noise_matrix, nk.noise_matrix(kind, CLASSES, rate).float(), atol=0.12, rtol=0
    )


def test_clean_labels_are_kept():
    problem = Blobs(rate=0)
    run(problem, auto := started(problem), EPOCHS)
    assert auto.targets is None
    assert problem.accuracy() >= cross_entropy_accuracies(Blobs(rate=0))[-1] - 0.005


@pytest.mark.parametrize(("epochs", "lr"), [(2, 0.005), (4, 0.0003), (4, 0.05)])
def test_it_acts_in_a_short_run_however_fast_the_model_fits(epochs, lr):
    problem = Blobs()
    problem.optimizer.param_groups[0]["lr"] = lr
    run(problem, auto := started(problem, epochs), epochs)
    assert auto.noise_rate == pytest.approx(0.4, abs=0.05)
    assert (auto.targets.argmax(1) == problem.clean).float().mean() > 0.95


def test_it_says_why_it_keeps_the_labels():
    problem = Blobs(rate=0.8)
    with pytest.warns(UserWarning, match="epochs is 1"):
        started(problem, 1)
    with pytest.warns(UserWarning, match="do not tell the classes apart") as caught:
        run(problem, auto := started(problem, 4), 4)
    assert (auto.targets, auto.noise_rate, caught[0].filename) == (None, None, __file__)
    assert auto.reason in str(caught[0].message)


def test_noise_in_only_some_classes():
    problem, matrix = Blobs(), torch.eye(CLASSES)
    matrix[:2, :2] = torch.tensor([[0.65, 0.35], [0.35, 0.65]])
    problem.labels = nk.corrupt_labels(problem.clean, matrix)
    run(problem, auto := started(problem, 4), 4)
    torch.testing.assert_close(auto.noise_matrix, matrix, atol=0.08, rtol=0)


def test_a_shortcut_in_the_untrained_features_is_not_taken_for_noise():
    # Two clusters give 75% of the labels, and a faint column that training finds gives all.
    problem = Blobs(rate=0)
    problem.labels = labels = torch.arange(1200) % 2
    problem.x = torch.randn(1200, 60) + 3.0 * (labels ^ (torch.rand(1200) < 0.25))[:, None] - 1.5
    problem.x[:, 0] = 0.02 * labels - 0.01
    problem.model = nn.Sequential(Amplified(), nn.Linear(60, 2))
    problem.optimizer = torch.optim.Adam(problem.model.parameters(), 0.1)
    problem.loader = [(problem.x[i], labels[i], i) for i in torch.arange(1200).split(100)]
    run(problem, auto := started(problem, 8), 8)
    assert auto.targets is None
    assert auto.noise_rate < 0.02


class Amplified(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(60))

    def forward(self, x):
        return x * self.log_gain.exp()


def test_refining_keeps_a_rare_class_that_the_model_neglects():
    problem = Blobs()
    run(problem, auto := started(problem, 4), 2)
    totals = auto.targets.sum(0)
    auto.forward = lambda model, batch: model(batch[0]) - 4 * torch.eye(CLASSES)[0]
    run(problem, auto, 1)
    torch.testing.assert_close(auto.targets.sum(0), totals, rtol=0.03, atol=0)


@pytest.mark.filterwarnings("ignore:Auto keeps")
@pytest.mark.parametrize("class_weights", [None, torch.arange(1.0, CLASSES + 1)])
@pytest.mark.parametrize("shape", [(12,), (12, 7)])
def test_the_loss_is_cross_entropy_with_padding_and_class_weights(shape, class_weights):
    labels = torch.randint(CLASSES, shape)
    labels[::4] = -100
    labels.view(12, -1)[:, 5:] = -100
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    auto = nk.Auto(model, optimizer, labels, 1, class_weights=class_weights)
    index = torch.randperm(12)
    batch = labels[index] if len(shape) == 1 else labels[index, :5]
    logits = torch.randn(*batch.shape, CLASSES)
    expected = F.cross_entropy(logits.flatten(0, -2), batch.flatten(), class_weights)
    torch.testing.assert_close(auto.loss(logits, index), expected)
    auto.targets = F.one_hot(labels[labels >= 0], CLASSES).float()
    torch.testing.assert_close(auto.loss(logits, index), expected)


def test_labels_by_token():
    problem = Blobs(rate=0.3)
    x, labels = problem.x.view(200, 6, 30), problem.labels.view(200, 6).clone()
    labels[::2, 4:] = -100
    problem.labels = labels
    short, long = torch.arange(200).view(100, 2).T
    problem.loader = [(x[i, :4], labels[i, :4], i) for i in short.split(20)]
    problem.loader += [(x[i], labels[i], i) for i in long.split(20)]
    run(problem, auto := started(problem, 4), 4)
    assert auto.noise_rate == pytest.approx(0.3, abs=0.05)
    truth = problem.clean[labels.flatten() >= 0]
    assert (auto.targets.argmax(1) == truth).float().mean() > 0.95


def test_hundreds_of_classes_in_blocks_and_with_wide_features(monkeypatch):
    monkeypatch.setattr(relabel, "BLOCK_ROWS", 2000)
    monkeypatch.setattr(relabel, "BLOCK_ROWS_PER_CLASS", 1)
    monkeypatch.setattr(own_features, "MOST_COLUMNS", 50)
    clean = torch.arange(4000) // 40
    x = torch.randn(100, 80)[clean] + 0.5 * torch.randn(4000, 80)
    labels = nk.corrupt_labels(clean, nk.noise_matrix("symmetric", 100, 0.3))
    model = nn.Linear(80, 100)
    optimizer = torch.optim.Adam(model.parameters())
    auto, index = nk.Auto(model, optimizer, labels, 2), torch.arange(4000)
    auto.loss(model(x), index).backward()
    optimizer.step()
    auto.end_epoch([(x, labels, index)])
    assert auto.noise_rate == pytest.approx(0.3, abs=0.02)
    assert (auto.targets.argmax(1) == clean).float().mean() > 0.98
    torch.testing.assert_close(auto.targets.sum(1), torch.ones(4000))


def test_targets_that_cannot_fit_are_refused():
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="need more than"):
        nk.Auto(model, torch.optim.SGD(model.parameters()), torch.arange(100_000), 3)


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
