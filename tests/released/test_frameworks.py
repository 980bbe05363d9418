"""Checkpoints that release 0.1.0 wrote through each framework resume to the same end.

To write frameworks/ again, run this file with that release on the path.
"""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk

FOLDER = Path(__file__).with_name("frameworks")
EPOCHS, STOP = 4, 2
CLIPPING = {"max_grad_norm": 0.5, "sigma": 0.1}


def build():
    torch.manual_seed(0)
    x = torch.randn(48, 6)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), x, x[:, :3].argmax(1)


def outcome(net, clipper, d2l, monitor):
    return {
        "weights": net.state_dict(),
        "steps": clipper.steps,
        "lids": d2l.lids,
        "history": monitor.history,
    }


def lightning(checkpoint, resume):
    import lightning as L

    from ndsgd_kernels.integrations.lightning import D2LCallback, LIDCallback, NDSGDCallback

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return d2l.loss(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

        def on_train_epoch_end(self):
            if self.current_epoch + 1 == STOP:
                self.trainer.save_checkpoint(checkpoint / "last.ckpt")

    net, x, y = build()
    ndsgd, d2l, lid = NDSGDCallback(**CLIPPING), D2LCallback("net.1"), LIDCallback(["net.1"])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(callbacks=[ndsgd, d2l, lid], max_epochs=EPOCHS, accelerator="cpu", **quiet)
    loader = DataLoader(TensorDataset(x, y), batch_size=24)
    trainer.fit(Module(), loader, ckpt_path=checkpoint / "last.ckpt" if resume else None)
    return outcome(net, ndsgd.clipper, d2l.d2l, lid.monitor)


def transformers(checkpoint, resume):
    from transformers import Trainer, TrainingArguments

    from ndsgd_kernels.integrations.huggingface import D2LCallback, LIDCallback, NDSGDCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, labels=None):
            return {"logits": self.net(x)}

    net, x, y = build()
    arguments = TrainingArguments(
        "output",
        num_train_epochs=EPOCHS,
        learning_rate=0.01,
        per_device_train_batch_size=24,
        save_strategy="no" if resume else "epoch",
        use_cpu=True,
        disable_tqdm=True,
    )
    samples = [{"x": row, "labels": label} for row, label in zip(x, y, strict=True)]
    trainer = Trainer(Model(), arguments, train_dataset=samples)
    ndsgd, d2l = NDSGDCallback(trainer, **CLIPPING), D2LCallback(trainer, "net.1")
    lid = LIDCallback(trainer, ["net.1"])
    for callback in (ndsgd, d2l, lid):
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=str(checkpoint) if resume else None)
    if not resume:
        shutil.copytree(f"output/checkpoint-{2 * STOP}", checkpoint)
    return outcome(net, ndsgd.clipper, d2l.d2l, lid.monitor)


def accelerate(checkpoint, resume):
    from accelerate import Accelerator

    from ndsgd_kernels.integrations.accelerate import attach

    net, x, y = build()
    accelerator, loader = Accelerator(cpu=True), DataLoader(TensorDataset(x, y), batch_size=24)
    model, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters(), 0.01))
    clipper = attach(accelerator, model, optimizer, **CLIPPING)
    d2l, monitor = nk.D2L(model, optimizer, "1", EPOCHS), nk.LIDMonitor(net, ["1"])
    accelerator.register_for_checkpointing(d2l, monitor)
    if resume:
        accelerator.load_state(checkpoint)
    for epoch in range(STOP if resume else 0, EPOCHS):
        for batch, labels in loader:
            accelerator.backward(F.cross_entropy(model(batch), labels))
            optimizer.step()
            optimizer.zero_grad()
        d2l.end_epoch(loader)
        if epoch + 1 == STOP:
            accelerator.save_state(checkpoint)
    return outcome(net, clipper, d2l, monitor)


FRAMEWORKS = {run.__name__: run for run in (lightning, transformers, accelerate)}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_checkpoint_resumes_to_the_end_of_the_unbroken_run(name, tmp_path, monkeypatch):
    pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    end = FRAMEWORKS[name](shutil.copytree(FOLDER / name, tmp_path / name), resume=True)
    expected = torch.load(FOLDER / "ends.pt", weights_only=True)[name]
    torch.testing.assert_close(end, expected, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    ends = {name: run(FOLDER / name, resume=False) for name, run in FRAMEWORKS.items()}
    torch.save(ends, FOLDER / "ends.pt")
