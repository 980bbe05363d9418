"""What each rank of test_distributed runs. In the last run, rank 1 dies after four epochs."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

import ndsgd_kernels as nk
from ndsgd_kernels.train import cli
from ndsgd_kernels.train.launch import joined
from ndsgd_kernels.train.trainer import Trainer


def check_that_d2l_decides_once():
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 2))
    d2l = nk.D2L(model, torch.optim.SGD(model.parameters()), "0", 10)
    torch.manual_seed(dist.get_rank())
    x = torch.randn(128, 8)
    flat = x * (torch.arange(8) < 2)
    for _ in range(5):
        d2l.end_epoch([flat])
    d2l.end_epoch([x if dist.get_rank() == 1 else flat])
    decisions = [None, None]
    dist.all_gather_object(decisions, (d2l.turning_point, d2l.alpha, d2l.lids))
    assert decisions[0] == decisions[1]
    assert d2l.turning_point == 6


def train(name, method):
    data, folder, options = sys.argv[1:]
    line = ["train", "--data", data, "--out", f"{folder}/{name}", *f"{options} {method}".split()]
    cli.main(line)


def dying(trainer, run_epoch=Trainer.run_epoch):
    if dist.get_rank() == 1 and len(trainer.history) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return run_epoch(trainer)


if __name__ == "__main__":
    with joined():
        check_that_d2l_decides_once()
        for method in ("ndsgd", "auto"):
            train(method, f"--model mlp --optimizer sgd --method {method}")
        train("whole", "--model cnn-small --augment")
        Trainer.run_epoch = dying
        train("broken", "--model cnn-small --augment")
