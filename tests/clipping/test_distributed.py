"""Two ranks on gloo take the steps of one process, noise included."""

import contextlib
import datetime
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import ndsgd_kernels as nk
from ndsgd_kernels.clipping.step import scalars, tuner
from ndsgd_kernels.common import ranks
from tests.clipping import zoo

RANKS = 2
# Each rank's batches in one Group.
SPLITS = {
    "even": [[4], [4]],
    "one": [[3], [5]],
    "several": [[1, 3], [2, 2]],
    "empty": [[0, 0], [3, 5]],
}
CHOSEN = {"max_grad_norm": None, "sigma": None}
CASES = {
    "ddp": ("ddp", "self-attention", "one", True, {}),
    "ddp, accumulating": ("ddp", "tied head", "several", True, {}),
    "ddp, no_sync": ("ddp", "self-attention", "several", False, {}),
    "ddp, an empty rank": ("ddp", "plain", "empty", False, {}),
    "ddp, summed": ("ddp", "perceptron", "several", False, {"loss_reduction": "sum"}),
    "ddp, poisson": ("ddp", "perceptron", "several", False, {"expected_group_size": 11}),
    "ddp, layers": ("ddp", "checkpoint", "one", True, {"max_grad_norm": {"head": 0.1, "": 0.2}}),
    "ddp, excluded": ("ddp", "perceptron", "even", True, {"exclude": "head"}),
    "ddp, unused": ("ddp unused", "experts", "several", False, {}),
    "ddp, attached inside": ("ddp inside", "perceptron", "one", True, {}),
    "ddp, a penalty": ("ddp", "perceptron", "one", True, {"penalty": 0.01}),
    "ddp, no settings": ("ddp", "perceptron", "several", False, CHOSEN),
    "ddp, no settings, an empty rank": ("ddp", "plain", "empty", False, CHOSEN),
    "ddp, counting on the device": ("ddp device", "perceptron", "several", True, {"penalty": 0.01}),
    "ddp, choosing on the device": ("ddp device", "perceptron", "several", False, CHOSEN),
    "fsdp, no settings": ("fsdp", "perceptron", "one", True, CHOSEN),
    "fsdp": ("fsdp", "self-attention", "one", True, {}),
    "fsdp, accumulating": ("fsdp", "tied head", "several", True, {}),
    "fsdp, no sync": ("fsdp", "self-attention", "several", False, {}),
    "fsdp, derived weights": ("fsdp", "weight norm", "one", True, {}),
    "fsdp, general rule": ("fsdp", "bilinear", "several", False, {}),
    "fsdp, checkpoint": ("fsdp", "checkpointed block", "one", True, {}),
    "fsdp, layers": ("fsdp", "perceptron", "one", True, {"max_grad_norm": {"head": 0.1, "": 0.2}}),
}


def build(name):
    torch.manual_seed(0)
    if name == "plain":
        layers = zoo.square(), torch.nn.Tanh(), zoo.square()
        return torch.nn.Sequential(*layers), zoo.vectors(8), torch.randint(3, (8,))
    return zoo.build(name, 8)


def train(model, run, batches, options, synced=lambda last: contextlib.nullcontext()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    options = {"max_grad_norm": 0.3, "sigma": 0.05, "loss_scale": 1} | options
    penalty = options.pop("penalty", 0)
    clipper = nk.attach(model, optimizer, **options)
    reduction = options.get("loss_reduction", "mean")
    for step in range(3):
        optimizer.zero_grad(set_to_none=step < 2)
        for index, (x, y) in enumerate(batches, start=1):
            with synced(index == len(batches)):
                F.cross_entropy(run(x), y, reduction=reduction).backward()
            if penalty:
                (penalty * sum(p.square().sum() for p in model.parameters())).backward()
        with mock.patch.object(tuner, "has_turned", lambda now: now.updates > 1):
            optimizer.step()
    return {"norms": clipper.group_norms(all_ranks=True)}


def train_as_rank(rank, wrapper, name, split, always_syncs, options):
    model, x, y = build(name)
    sizes = SPLITS[split]
    pieces = list(zip(*(t.split(sizes[0] + sizes[1]) for t in (x, y)), strict=True))
    batches = pieces[rank * len(sizes[0]) :][: len(sizes[rank])]
    torch.manual_seed(rank)  # the first rank's seed is to win
    if wrapper == "fsdp":
        for part in [model.mix] if name == "tied head" else model.children():
            fully_shard(part)
        run = fully_shard(model)
    else:
        run = DistributedDataParallel(model, find_unused_parameters="unused" in wrapper)

    def synced(last):
        if wrapper == "fsdp":
            run.set_requires_gradient_sync(last or always_syncs)
        elif not (last or always_syncs):
            return run.no_sync()
        return contextlib.nullcontext()

    with mock.patch.object(scalars, "is_on_host", return_value="device" not in wrapper):
        found = train(model if "inside" in wrapper else run, run, batches, options, synced)
    state = model.state_dict()
    return found | {key: t.full_tensor() if wrapper == "fsdp" else t for key, t in state.items()}


def most_layers_gathered():
    """While any layer's gradient is computed, in either pass."""
    model = torch.nn.Sequential(*(zoo.square() for _ in range(5)))
    weights, counts = [], []

    def count(_):
        counts.append(sum(weight.untyped_storage().size() > 0 for weight in weights))

    def watch(layer, args, output):
        weights.append(layer.weight)
        output.register_hook(count)

    for layer in model:
        layer.register_forward_hook(watch)
        fully_shard(layer)
    optimizer = torch.optim.SGD(fully_shard(model).parameters())
    nk.attach(model, optimizer, 0.1, 0.1)
    model(zoo.vectors(3)).mean().backward()
    assert len(counts) == 2 * 5
    return max(counts)


def run_rank(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, RANKS, rank)
    results = {case: train_as_rank(rank, *arguments) for case, arguments in CASES.items()}
    torch.save(results, folder / f"{rank}.pt")
    assert most_layers_gathered() <= 2  # the layer at work, and the one fetched ahead
    # Gloo aborts at exit if its worker is the one to free a Python tensor, so we must hold it.
    total = weakref.ref(ranks.total(torch.ones(())))
    ranks.total(torch.ones(()))
    assert total() == RANKS
    dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="fully_shard would move the model to a GPU")
def test_ranks_give_the_update_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), RANKS)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    alone = {}
    for case, (_, name, _, _, options) in CASES.items():
        model, x, y = build(name)
        torch.manual_seed(0)
        alone[case] = train(model, model, [(x, y)], options) | model.state_dict()
    torch.testing.assert_close(first, alone)
