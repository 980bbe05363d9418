"""NDSGD, D2L and the LID monitor with Accelerate: accelerate launch examples/accelerate_loop.py"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk
from ndsgd_kernels.integrations.accelerate import attach

EPOCHS = 5

torch.manual_seed(0)
inputs = torch.randn(512, 20)
labels = inputs[:, :4].argmax(1)
loader = DataLoader(TensorDataset(inputs, labels), batch_size=32, shuffle=True)
net = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4))

accelerator = Accelerator(gradient_accumulation_steps=2)
model, optimizer, loader = accelerator.prepare(
    net, torch.optim.Adam(net.parameters(), 0.01), loader
)

# Each of the three works without the others.
attach(accelerator, model, optimizer, max_grad_norm=1.0, sigma=0.01)
d2l = nk.D2L(model, optimizer, "1", EPOCHS)
monitor = nk.LIDMonitor(net, ["1"])
accelerator.register_for_checkpointing(d2l, monitor)

for _ in range(EPOCHS):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(d2l.loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    d2l.end_epoch(loader)

accelerator.print(f"LID {monitor.history['1'][-1]:.1f}")
predicted = net(inputs.to(accelerator.device)).argmax(1).cpu()
accelerator.print(f"accuracy {(predicted == labels).float().mean():.2f}")
accelerator.wait_for_everyone()
accelerator.end_training()
