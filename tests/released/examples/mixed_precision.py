"""NDSGD with autocast, a GradScaler and torch.compile: python examples/mixed_precision.py"""

import torch
import torch.nn.functional as F
from torch import nn

import ndsgd_kernels as nk

device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = torch.randn(512, 20, device=device)
labels = inputs[:, :4].argmax(1)

model = torch.compile(nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4)).to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(device)
nk.attach(model, optimizer, max_grad_norm=1.0, sigma=0.01, scaler=scaler)

for _ in range(5):
    for x, y in zip(inputs.split(64), labels.split(64), strict=True):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

print(f"accuracy {(model(inputs).argmax(1) == labels).float().mean():.2f}")
