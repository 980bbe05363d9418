"""A small problem that a network first learns and then memorises, and a user's loop for it."""

import torch
from torch import nn

import ndsgd_kernels as nk

CLASSES = 5


class Blobs:
    def __init__(self, kind="symmetric", rate=0.4, samples=1200):
        torch.manual_seed(0)
        self.centres = 0.7 * torch.randn(CLASSES, 30)
        (self.x, self.clean), self.test = self.draw(samples), self.draw(1000)
        self.labels = nk.corrupt_labels(self.clean, nk.noise_matrix(kind, CLASSES, rate))
        self.model = nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, CLASSES))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.005)
        self.loader = [(self.x[i], self.labels[i], i) for i in torch.arange(samples).split(100)]

    def draw(self, samples):
        y = torch.arange(samples) % CLASSES
        return self.centres[y] + torch.randn(samples, 30), y

    def epoch(self, loss):
        for x, _, index in self.loader:
            self.optimizer.zero_grad()
            loss(self.model(x), index).backward()
            self.optimizer.step()

    def accuracy(self):
        x, y = self.test
        return (self.model(x).argmax(1) == y).float().mean().item()
