"""NDSGD, D2L and the LID monitor in Lightning: python examples/lightning_callback.py"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ndsgd_kernels.integrations.lightning import D2LCallback, LIDCallback, NDSGDCallback


class Classifier(L.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(20, 64), nn.ReLU())
        self.head = nn.Linear(64, 4)
        self.loss = loss

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch):
        x, y = batch
        return self.loss(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


x = torch.randn(512, 20)
y = x[:, :4].argmax(1)

# Each of the three works without the others.
ndsgd = NDSGDCallback(max_grad_norm=1.0, sigma=0.01)
d2l = D2LCallback("body")
lid = LIDCallback(["body"])

model = Classifier(d2l.loss)
trainer = L.Trainer(
    callbacks=[ndsgd, d2l, lid],
    max_epochs=5,
    accumulate_grad_batches=2,
    devices=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True))

print(f"{ndsgd.clipper.clipped_share:.0%} clipped, LID {lid.monitor.history['body'][-1]:.1f}")
print(f"accuracy {(model(x).argmax(1) == y).float().mean():.2f}")
