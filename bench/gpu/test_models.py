"""A clipped and noised step of full-size models, beside the plain step and Opacus's."""

import importlib.util
import warnings

import pytest
import torch
from torch import nn

from bench.step_models import Logits, images, tokens
from bench.test_step import clipped_step, opacus_step, plain_step


def vit_b(size):
    hf = pytest.importorskip("transformers")
    side = size(224, 32)
    config = hf.ViTConfig(num_labels=1000, num_hidden_layers=size(12, 1), image_size=side)
    return Logits(hf.ViTForImageClassification(config)), images(size(128, 2), 3, side, side)


def gpt2(size):
    hf = pytest.importorskip("transformers")
    config = hf.GPT2Config(n_layer=size(12, 1), vocab_size=size(50257, 99), use_cache=False)
    return Logits(hf.GPT2LMHeadModel(config)), tokens(size(64, 2), size(256, 8), config.vocab_size)


def groupnorm_resnet(size):
    models = pytest.importorskip("torchvision.models")
    model = size(models.resnet50, models.resnet18)(norm_layer=lambda width: nn.GroupNorm(32, width))
    return model, images(size(128, 2), 3, size(224, 32), size(224, 32))


class InBfloat16(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.inner(x).float()


@pytest.mark.parametrize("build", [vit_b, gpt2, groupnorm_resnet], ids=lambda build: build.__name__)
def test_step(race, gpu, size, build):
    warnings.simplefilter("ignore")
    with gpu:
        model, batch = build(size)
    model = InBfloat16(model).train()
    peers = {"plain": plain_step(model, batch)}
    if importlib.util.find_spec("opacus"):
        modes = {f"opacus-{mode}": opacus_step(model, batch, mode) for mode in ("hooks", "ghost")}
        peers |= {name: step for name, step in modes.items() if step}

    def note(seconds):
        return f"| over plain: {seconds['ours'] / seconds['plain']:.2f}x"

    table = "GPU clipped step in bfloat16 (targets: 1.10x plain at most, Opacus's best mode 2x)"
    race(table, clipped_step(model, batch), peers, budget=size(2.0, 0), note=note)
