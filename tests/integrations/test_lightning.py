import pickle

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk
from tests.clipping import truth
from tests.integrations import runs

L = pytest.importorskip("lightning.pytorch")
from ndsgd_kernels.integrations.lightning import D2LCallback, LIDCallback, NDSGDCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


class Module(L.LightningModule):
    """Has no forward."""

    def __init__(self, loss=F.cross_entropy, **sgd):
        super().__init__()
        self.net, self.loss, self.sgd = runs.perceptron(), loss, sgd

    def training_step(self, batch):
        return self.loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), runs.RATE, **self.sgd)


class WithForward(Module):
    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return {"loss": self.loss(self(batch[0]), batch[1])}


class Manual(WithForward):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch)["loss"] / 3)
        if index % 3 == 2:
            self.optimizers().step()
            self.zero_grad()


def fit(
    module, callbacks, count=11, checkpoint=None, sampler=None, batch=2, loader=None, **options
):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = (
        {"max_epochs": 1, "accumulate_grad_batches": 3} | dict.fromkeys(quiet, False) | options
    )
    trainer = L.Trainer(accelerator="cpu", callbacks=callbacks, **options)
    loader = loader or DataLoader(TensorDataset(*runs.points(count)), batch, sampler=sampler)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    return trainer


def expected(count=11, group_size=6):
    losses = runs.cross_entropies(*runs.points(count))
    return runs.expected(runs.perceptron(), losses, count, group_size)


def saving(folder):
    saver = L.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    return saver, {"enable_checkpointing": True}


@pytest.mark.parametrize("kind", [Module, WithForward])
@pytest.mark.parametrize("batches", [1, 4])
def test_the_update_is_the_clipped_mean_of_each_group(kind, batches):
    bound, wanted = expected(group_size=2 * batches)
    fit(module := kind(), NDSGDCallback(bound, 0.0), accumulate_grad_batches=batches)
    runs.assert_weights(module, wanted)


def test_a_compiled_module():
    bound, wanted = expected()
    module = torch.compile(WithForward(), backend="aot_eager")
    fit(module, NDSGDCallback(bound, 0.0))
    runs.assert_weights(module, wanted)


def test_a_used_callback_pickles_with_its_state():
    fit(Module(), callback := NDSGDCallback(1.0, 0.1))
    assert pickle.loads(pickle.dumps(callback)).state_dict()["steps"] == 2


def test_manual_optimization_states_its_own_scale():
    bound, wanted = expected()
    fit(module := Manual(), NDSGDCallback(bound, 0.0, loss_scale=1 / 3), accumulate_grad_batches=1)
    runs.assert_weights(module, wanted)
    with pytest.raises(nk.ClippingError, match="loss_scale"):
        fit(Manual(), NDSGDCallback(bound, 0.0), accumulate_grad_batches=1)


@pytest.mark.parametrize("fused", [False, True])
def test_float16_with_a_grad_scaler(fused):
    fit(plain := Module(), NDSGDCallback(2.0, 0.1))
    precision = L.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))
    fit(scaled := Module(fused=fused), NDSGDCallback(2.0, 0.1), plugins=precision)
    runs.assert_weights(scaled, runs.weights(plain), 2e-3)


def test_the_noise_resumes_from_a_checkpoint_and_in_a_second_fit(tmp_path):
    saver, options = saving(tmp_path)
    fit(whole := Module(), [NDSGDCallback(1.0, 0.1, seed=1), saver], max_epochs=2, **options)
    callback = NDSGDCallback(1.0, 0.1, seed=2)
    fit(resumed := Module(), callback, checkpoint=tmp_path / "epoch=0.ckpt", max_epochs=2)
    runs.assert_weights(resumed, runs.weights(whole), 0)
    assert callback.clipper.steps == 4

    trainer = fit(twice := Module(), NDSGDCallback(1.0, 0.1, seed=1))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(twice, trainer.train_dataloader)
    runs.assert_weights(twice, runs.weights(whole), 0)


def test_a_failed_fit_leaves_the_module_plain():
    module = Module(loss=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(module, NDSGDCallback(1.0, 0.0))
    assert not {"forward", "training_step"} & vars(module).keys()


def test_d2l_equals_a_plain_loop_and_resumes(monkeypatch, tmp_path):
    options = runs.turn_at_the_third_epoch(monkeypatch)
    plain, wanted = runs.plain_d2l_run(*runs.points(24), 6, 5, options)
    saver, saves = saving(tmp_path)
    for checkpoint in (None, tmp_path / "epoch=1.ckpt"):
        callback = D2LCallback("net.1", **options)
        module = WithForward(callback.loss, momentum=0.5)
        trainer = fit(module, [callback, saver], 24, checkpoint, max_epochs=5, **saves)
        assert callback.d2l.turning_point == 3
        assert callback.d2l.lids == pytest.approx(plain.lids, rel=1e-3)
        assert trainer.callback_metrics["d2l/alpha"] == pytest.approx(plain.alpha, rel=1e-3)
        runs.assert_weights(module, wanted, 1e-4)


def test_d2l_counts_epochs_from_max_steps():
    callback = D2LCallback("net.1", forward=lambda module, batch: module.net(batch[0]))
    fit(Module(callback.loss), callback, max_epochs=-1, max_steps=6)
    assert callback.d2l.epochs == len(callback.d2l.lids) == 3


def test_d2l_says_what_the_module_lacks():
    with pytest.raises(ValueError, match="no forward"):
        fit(Module(), D2LCallback("net.1"))
    with pytest.raises(ValueError, match="in place of cross-entropy"):
        fit(WithForward(), D2LCallback("net.1"))


def test_the_monitor_logs_and_resumes(tmp_path):
    saver, saves = saving(tmp_path)
    histories = []
    for checkpoint in (None, tmp_path / "epoch=0.ckpt"):
        callback = LIDCallback("net.1", k=5)
        trainer = fit(Module(), [callback, saver], 12, checkpoint, batch=12, max_epochs=3, **saves)
        histories.append(callback.monitor.history["net.1"])
        assert trainer.callback_metrics["lid/net.1"] == pytest.approx(histories[-1][2])
    assert histories[0] == histories[1]
    assert histories[0][0] == pytest.approx(runs.first_lid(12))


def test_no_settings():
    fit(module := Module(), NDSGDCallback(), 24)
    runs.assert_weights(module, runs.tuned_run(24, 6))


class TwoLoaders(Module):
    def __init__(self, joins, declares):
        super().__init__()
        self.joins, self.declares = joins, declares

    def training_step(self, batch):
        batches = [batch["first"], batch["others"][0]]
        for x, _ in batches if self.declares else ():
            self.trainer.callbacks[0].clipper.declare_batch(x, torch.arange(len(x)))
        if self.joins:
            return super().training_step([torch.cat(each) for each in zip(*batches, strict=True)])
        return sum(map(super().training_step, batches)) / 2


@pytest.mark.parametrize(("joins", "declares"), [(False, False), (True, False), (False, True)])
def test_each_loader_brings_samples_of_its_own(joins, declares):
    x, y = runs.points(16)
    first, second = (DataLoader(TensorDataset(x[r], y[r]), 8) for r in (slice(8), slice(8, 16)))
    callback = NDSGDCallback(1.0, 0.0)
    loaders = {"first": first, "others": [second]}
    fit(TwoLoaders(joins, declares), callback, loader=loaders, accumulate_grad_batches=1)
    grads = truth.classifier_gradients(runs.perceptron(), x, y)
    if declares:  # the module's own word stands: here, that the rows are pairs
        grads = {name: (each[:8] + each[8:]) / 2 for name, each in grads.items()}
    torch.testing.assert_close(callback.clipper.norms, truth.norms_of(grads).float())
