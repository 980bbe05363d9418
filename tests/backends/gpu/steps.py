"""Small models that, between them, launch every clipping kernel."""

import torch
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk


def mlp():
    return nn.Sequential(nn.Linear(20, 50), nn.ReLU(), nn.Linear(50, 5)), torch.randn(6, 20)


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.GroupNorm(4, 32), nn.Conv2d(32, 32, 3, 2, groups=32)),
        *(nn.Conv2d(32, 64, 3), nn.Flatten(), nn.Linear(256, 5)),
    )
    return model, torch.randn(6, 3, 12, 12)


def tokens():
    model = nn.Sequential(
        *(nn.Embedding(30, 64), nn.LayerNorm(64), nn.Linear(64, 96)),
        *(nn.Flatten(), nn.Linear(96 * 7, 5)),
    )
    return model, torch.randint(30, (6, 7))


MODELS = {"mlp": mlp, "cnn": cnn, "tokens": tokens}


def clipped_step(name, device):
    torch.manual_seed(0)
    model, x = (each.to(device) for each in MODELS[name]())
    y = torch.randint(5, (len(x),)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    nk.attach(model, optimizer, max_grad_norm=1.0, sigma=0.01, seed=1)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    return model, step
