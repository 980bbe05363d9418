"""Unmodified models of Hugging Face, PEFT and torchvision, with their dropout and own losses."""

import pytest
import torch
from torch.nn import functional as F

from tests.clipping import truth

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
torchvision = pytest.importorskip("torchvision")

BATCH = LENGTH = 4
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
DECODER = SIZES | {"intermediate_size": 8, "num_key_value_heads": 1, "pad_token_id": 0}


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, **options))


def checkpointed_llama():
    model = llama(tie_word_embeddings=True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


LANGUAGE_MODELS = {
    "gpt-2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES)),
    "llama, checkpointed": checkpointed_llama,
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)),
    "lora": lambda: peft.get_peft_model(
        llama(), peft.LoraConfig(init_lora_weights=False, lora_dropout=0.2)
    ),
}


def gradients(model, losses):
    """In float32, on the model itself: these models cast, and draw other masks in float64."""
    parameters = truth.trainable(model)
    torch.manual_seed(1)
    rows = [torch.autograd.grad(x, [*parameters.values()], retain_graph=True) for x in losses()]
    torch.manual_seed(1)
    return {name: torch.stack(g) for name, *g in zip(parameters, *rows, strict=True)}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_models_with_their_own_loss(name):
    model = LANGUAGE_MODELS[name]().train()
    ids = torch.randint(1, 20, (BATCH, LENGTH))
    labels = ids.clone()
    labels[0, 2:] = -100

    def losses():
        logits, targets = model(input_ids=ids).logits[:, :-1], labels[:, 1:]
        shares = F.cross_entropy(logits.mT, targets, reduction="none").sum(1) / (targets > 0).sum()
        return BATCH * shares

    grads = gradients(model, losses)
    clipper = truth.check_backward(model, grads, lambda _: model(labels=labels, input_ids=ids).loss)
    assert not any("general" in rule for rule in clipper.report().values())


def test_swin_transformer():
    model = torchvision.models.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [2, 2], num_classes=3)
    x, y = torch.randn(BATCH, 3, 16, 16), torch.randint(3, (BATCH,))
    grads = gradients(model, lambda: F.cross_entropy(model(x), y, reduction="none"))
    clipper = truth.check_backward(model, grads, lambda _: F.cross_entropy(model(x), y))
    assert not any("general" in rule for rule in clipper.report().values())
