"""The models whose training step is benchmarked, each with a function that gives its loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def images(batch, *shape, classes=10):
    return torch.randn(batch, *shape), torch.randint(classes, (batch,))


def tokens(batch, length, vocabulary):
    return tuple(torch.randint(vocabulary, (batch, length)) for _ in range(2))


def loss_of(logits, y):
    return F.cross_entropy(logits.flatten(0, -2), y.flatten())


def classifying(model, batch):
    """The model, and a function from it to its loss on the batch."""

    def loss(net, criterion=loss_of):
        return criterion(net(batch[0]), batch[1])

    loss.samples = batch[0]
    return model, loss


def in_bfloat16(model, loss):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this processor emulates bfloat16, at minutes for a step")
    return model, torch.autocast("cpu", torch.bfloat16)(loss)


def mlp():
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return classifying(nn.Sequential(*layers), images(128, 784))


def small_cnn():
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    return classifying(model, images(128, 1, 28, 28))


def groupnorm_cnn():
    layers, before = [], 3
    for width in (64, 128, 196):
        for _ in range(2):
            layers += [nn.Conv2d(before, width, 3, padding=1), nn.GroupNorm(4, width), nn.ReLU()]
            before = width
        layers.append(nn.MaxPool2d(2))
    head = nn.Flatten(), nn.Linear(196 * 16, 256), nn.ReLU(), nn.Linear(256, 10)
    return classifying(nn.Sequential(*layers, *head), images(64, 3, 32, 32))


def depthwise():
    layers, before = [nn.Conv2d(3, 32, 3, 2, 1), nn.GroupNorm(8, 32), nn.ReLU6()], 32
    for width, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)):
        layers += [nn.Conv2d(before, before, 3, stride, 1, groups=before, bias=False)]
        layers += [nn.GroupNorm(8, before), nn.ReLU6()]
        layers += [nn.Conv2d(before, width, 1, bias=False), nn.GroupNorm(8, width), nn.ReLU6()]
        before = width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 10)
    return classifying(nn.Sequential(*layers, *head), images(64, 3, 64, 64))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.attend(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary, outputs, depth, checkpointed=False, width=256):
        super().__init__()
        self.checkpointed = checkpointed
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, 4) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(x)


def transformer():
    return classifying(Transformer(20_000, 20_000, depth=4), tokens(32, 128, 20_000))


def checkpointed():
    return classifying(Transformer(256, 256, depth=8, checkpointed=True), tokens(16, 128, 256))


class Logits(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).logits


def vit():
    import transformers as hf

    config = hf.ViTConfig(
        hidden_size=192,
        num_hidden_layers=6,
        num_attention_heads=3,
        intermediate_size=768,
        num_labels=10,
    )
    return classifying(Logits(hf.ViTForImageClassification(config)), images(16, 3, 224, 224))


def gpt2():
    import transformers as hf

    config = hf.GPT2Config(n_layer=4, use_cache=False)
    return classifying(Logits(hf.GPT2LMHeadModel(config)), tokens(8, 64, config.vocab_size))


def lora():
    import peft
    import transformers as hf

    model = hf.DistilBertForSequenceClassification(hf.DistilBertConfig(num_labels=10))
    config = peft.LoraConfig(r=8, target_modules=["q_lin", "v_lin"], task_type="SEQ_CLS")
    batch = tokens(16, 64, 30_000)[0], torch.randint(10, (16,))
    return classifying(Logits(peft.get_peft_model(model, config)), batch)


def resnet18():
    import torchvision

    return classifying(torchvision.models.resnet18(num_classes=10), images(32, 3, 112, 112))


ONE_PASS = [mlp, small_cnn, groupnorm_cnn, transformer, vit, depthwise, gpt2, lora]
TWO_PASS = [resnet18, checkpointed]
