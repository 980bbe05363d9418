"""A clipped and noised step of full-size models, beside the plain step and its peers'."""

import gc
import importlib.util
import warnings

import pytest
import torch
from torch import nn

import ndsgd_kernels as nk
from bench.gpu.peers import ghost_step, vmap_step
from bench.step_models import Logits, images, loss_of, tokens
from bench.test_step import clipped_step, opacus_step, plain_step

TARGETS = {128: 1.15, 32: 1.3}  # times the plain step on an H100, by batch size


def vit_b(size, batch):
    hf = pytest.importorskip("transformers")
    side = size(224, 32)
    config = hf.ViTConfig(num_labels=1000, num_hidden_layers=size(12, 1), image_size=side)
    return Logits(hf.ViTForImageClassification(config)), images(size(batch, 2), 3, side, side)


def gpt2(size, batch):
    hf = pytest.importorskip("transformers")
    config = hf.GPT2Config(n_layer=size(12, 1), vocab_size=size(50257, 99), use_cache=False)
    return Logits(hf.GPT2LMHeadModel(config)), tokens(
        size(batch, 2), size(128, 8), config.vocab_size
    )


def groupnorm_resnet(size, batch):
    models = pytest.importorskip("torchvision.models")
    model = size(models.resnet50, models.resnet18)(norm_layer=lambda width: nn.GroupNorm(32, width))
    return model, images(size(batch, 2), 3, size(224, 32), size(224, 32))


class InBfloat16(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.inner(x).float()


def peer_steps(model, batch):
    """Opacus's two modes if it is here, and the same methods in plain PyTorch for any it lacks."""
    peers = {}
    for mode, own in (("hooks", vmap_step), ("ghost", ghost_step)):
        if importlib.util.find_spec("opacus") and (step := opacus_step(model, batch, mode)):
            peers[f"opacus-{mode}"] = step
            continue
        gc.collect()  # a failed peer may have filled the GPU
        try:
            _, step = own(model, batch, 1.0, 1e-3)
            step()
        except RuntimeError as error:  # out of memory, or a model that vmap cannot follow
            print(f"{own.__name__}: {str(error)[:200]}")
        else:
            peers[own.__name__.removesuffix("_step")] = step
    return peers


@pytest.mark.parametrize("samples", TARGETS)
@pytest.mark.parametrize("build", [vit_b, gpt2, groupnorm_resnet], ids=lambda build: build.__name__)
def test_step(race, gpu, size, build, samples):
    warnings.simplefilter("ignore")
    with gpu:
        model, batch = build(size, samples)
    model = InBfloat16(model).train()
    ours, plain = clipped_step(model, batch), plain_step(model, batch)
    try:
        plain()
    except torch.OutOfMemoryError:
        pytest.skip("even the plain step does not fit this GPU")
    ours()

    def note(seconds):
        return (
            f"| over plain: {seconds['ours'] / seconds['plain']:.2f}x, target {TARGETS[samples]}x"
        )

    table = "GPU clipped step in bfloat16 (target: twice as fast as the best clipping peer)"
    race(table, ours, {"plain": plain, **peer_steps(model, batch)}, budget=size(2.0, 0), note=note)


@pytest.mark.parametrize("peer", [vmap_step, ghost_step], ids=lambda peer: peer.__name__)
def test_the_peers_clip_as_we_do(gpu, peer):
    with gpu:
        layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Flatten(), nn.LayerNorm(72)
        model = nn.Sequential(*layers, nn.Linear(72, 10)).double()
        x, y = images(20, 3, 5, 5)
    twin, step = peer(model, (x.double(), y), 1.0, 0.0)
    step()
    nk.attach(model, torch.optim.SGD(model.parameters()), 1.0, 0.0)
    loss_of(model(x.double()), y).backward()
    grads = ([p.grad for p in each.parameters()] for each in (model, twin))
    torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-8)
