"""NDSGD under DDP or FSDP2: torchrun --nproc-per-node 2 examples/many_devices.py ddp|fsdp

Each rank takes a GPU if there are enough, and otherwise all use the CPU and gloo.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import ndsgd_kernels as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["ddp", "fsdp"])
kind = parser.parse_args().kind

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
inputs = torch.randn(512, 20, device=device)
labels = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    mesh = dist.init_device_mesh(device, (ranks,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
# The Group is the 64 samples of all ranks, and it gets its noise once.
nk.attach(model, optimizer, max_grad_norm=1.0, sigma=0.01)

for _ in range(5):
    for x, y in zip(inputs.split(64), labels.split(64), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rank::ranks]), y[rank::ranks]).backward()
        optimizer.step()

accuracy = (model(inputs).argmax(1) == labels).float().mean()
if rank == 0:
    print(f"accuracy {accuracy:.2f}")
dist.barrier()
dist.destroy_process_group()
