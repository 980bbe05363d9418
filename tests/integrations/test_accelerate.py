import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk
from tests.clipping import truth
from tests.integrations import runs

accelerate = pytest.importorskip("accelerate")
from ndsgd_kernels.integrations.accelerate import attach  # noqa: E402


class Loop:
    def __init__(self, count=11, batches=4, scaler=None, momentum=0.0, **options):
        self.accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=batches, **options
        )
        self.accelerator.scaler = scaler  # it makes one on a GPU only
        model = runs.perceptron()
        optimizer = torch.optim.SGD(model.parameters(), runs.RATE, momentum)
        loader = DataLoader(TensorDataset(*runs.points(count)), 2)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(model, optimizer, loader)

    def attach(self, *settings, **options):
        return attach(self.accelerator, self.model, self.optimizer, *settings, **options)

    def epoch(self, loss=F.cross_entropy):
        for x, y in self.loader:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(loss(self.model(x), y))
                self.optimizer.step()
                self.optimizer.zero_grad()


def check_update(count=11, group_size=8, tolerance=1e-5, **options):
    losses = runs.cross_entropies(*runs.points(count))
    bound, wanted = runs.expected(runs.perceptron(), losses, count, group_size)
    loop = Loop(count, **options)
    loop.attach(bound, 0.0)
    loop.epoch()
    runs.assert_weights(loop.model, wanted, tolerance)


@pytest.mark.parametrize("batches", [1, 4])
def test_the_update_is_the_clipped_mean_of_each_group(batches):
    check_update(group_size=2 * batches, batches=batches)


def test_a_grad_scaler_changes_nothing():
    check_update(scaler=torch.amp.GradScaler("cpu", growth_interval=1))


def test_bfloat16():
    check_update(mixed_precision="bf16", tolerance=1e-2)


def test_the_users_own_scale_multiplies():
    plain, scaled = Loop(), Loop()
    plain.attach(2.0, 0.1, seed=0)
    plain.epoch()
    scaled.attach(2.0, 0.1, seed=0, loss_scale=8)
    scaled.epoch(lambda logits, y: 8 * F.cross_entropy(logits, y))
    runs.assert_weights(scaled.model, runs.weights(plain.model))


def test_the_noise_resumes_from_a_checkpoint(tmp_path):
    whole = Loop()
    whole.attach(1.0, 0.1, seed=1)
    whole.epoch()
    whole.accelerator.save_state(tmp_path)
    whole.epoch()
    resumed = Loop()
    resumed.attach(1.0, 0.1, seed=2)
    resumed.accelerator.load_state(tmp_path)
    resumed.epoch()
    runs.assert_weights(resumed.model, runs.weights(whole.model), 0)


def test_d2l_equals_a_plain_loop_and_resumes(monkeypatch, tmp_path):
    options = runs.turn_at_the_third_epoch(monkeypatch)
    _, wanted = runs.plain_d2l_run(*runs.points(24), 8, 5, options)
    for first in (0, 2):
        loop = Loop(24, momentum=0.5)
        d2l = nk.D2L(loop.model, loop.optimizer, "1", 5, **options)
        loop.accelerator.register_for_checkpointing(d2l)
        if first:
            loop.accelerator.load_state(tmp_path / "1")
        for epoch in range(first, 5):
            loop.epoch(d2l.loss)
            d2l.end_epoch(loop.loader)
            loop.accelerator.save_state(tmp_path / str(epoch))
        assert d2l.turning_point == 3
        runs.assert_weights(loop.model, wanted, 1e-4)


@pytest.mark.parametrize("batches", [1, 2])
def test_accumulating_by_hand_needs_the_loss_scale(batches):
    def by_hand(**options):
        loop = Loop(8, batches)
        clipper = loop.attach(1.0, 0.0, **options)
        for x, y in loop.loader:
            loop.accelerator.backward(F.cross_entropy(loop.model(x), y) / 4)
        return clipper.group_norms()

    with pytest.raises(nk.ClippingError, match="loss_scale"):
        by_hand()
    grads = truth.classifier_gradients(runs.perceptron(), *runs.points(8))
    torch.testing.assert_close(by_hand(loss_scale=1 / 4), truth.norms_of(grads).float())


def test_no_settings():
    loop = Loop(24)
    loop.attach()
    loop.epoch()
    runs.assert_weights(loop.model, runs.tuned_run(24, 8))
