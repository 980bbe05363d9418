"""Trains one task with one method."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ndsgd_kernels as nk
from bench.accuracy.methods import Plain
from bench.accuracy.tasks import Task


def run(task: Task, method_type: type[Plain], root: Path, seed: int) -> dict[str, Any] | None:
    """The test score after each epoch, and the method's findings. None if it does not apply."""
    data, targets = task.load(root, seed)
    is_regression = targets.is_floating_point()
    if is_regression and not method_type.takes_regression:
        return None
    start = time.process_time()
    torch.manual_seed(seed)
    model = task.network(data.x, 1 if is_regression else int(data.y.max()) + 1)
    optimizer = task.optimizer(model)
    method = method_type(task, model, optimizer, data.x, targets)
    shuffling = torch.Generator().manual_seed(seed)
    scores = []
    for _ in range(task.epochs):
        for rows in torch.randperm(len(targets), generator=shuffling).split(task.batch):
            optimizer.zero_grad()
            method.loss(model(data.x[rows]), rows).backward()
            optimizer.step()
        method.end_epoch()
        scores.append(score(model, data.x_test, data.y_test))
    return {
        "scores": scores,
        "found": method.finish(),
        "wrong": (targets != data.y).float().mean().item(),
        "seconds": time.process_time() - start,
    }


def score(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """Accuracy, or R² for a regression, in percent."""
    with nk.evaluating(model):
        outputs = torch.cat([model(batch) for batch in x.split(500)])
    if y.is_floating_point():
        return 100 * (1 - (outputs[:, 0] - y).square().mean() / y.var()).item()
    return 100 * (outputs.argmax(1) == y).float().mean().item()
