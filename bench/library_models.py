"""Twenty models of timm, torchvision, transformers and diffusers, in float32 and bfloat16.

No kernel or rule was tuned to them. They are small enough for two cores.
"""

import importlib

import torch
from torch.nn import functional as F

from bench.step_models import Logits, classifying, images, in_bfloat16, tokens

TEXT = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 3, "vocab_size": 4000}
TEXT |= {"num_attention_heads": 4}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 64, "use_cache": False}


def from_timm(name, size=96, **options):
    model = importlib.import_module("timm").create_model(name, num_classes=10, **options)
    return classifying(model, images(16, 3, size, size))


def from_torchvision(name, size=96):
    model = importlib.import_module("torchvision").models.get_model(name, num_classes=10)
    return classifying(model, images(16, 3, size, size))


def from_transformers(name, **options):
    kind = getattr(importlib.import_module("transformers"), name)
    model, ids = kind(kind.config_class(**options)), tokens(16, 64, 4000)[0]
    if "Classification" in name:
        return classifying(Logits(model), (ids, torch.randint(2, (16,))))
    return model, lambda net: net(input_ids=ids, labels=ids).loss


def whisper():
    import transformers as hf

    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in
             {"layers": 2, "attention_heads": 4, "ffn_dim": 768}.items()}  # fmt: skip
    marks = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1)
    config = hf.WhisperConfig(
        **sizes,
        **marks,
        d_model=256,
        vocab_size=4000,
        max_source_positions=100,
        decoder_start_token_id=2,
    )
    sound, ids = torch.randn(16, 80, 200), tokens(16, 24, 4000)[0]
    return hf.WhisperForConditionalGeneration(config), lambda net: net(sound, labels=ids).loss


def from_diffusers(name, *conditions, **options):
    model = getattr(importlib.import_module("diffusers"), name)(sample_size=16, **options)
    x, steps = torch.randn(16, 4, 16, 16), torch.randint(1000, (16,))
    return model, lambda net: F.mse_loss(net(x, steps, *conditions).sample[:, :4].float(), x)


BUILDERS = {
    "convnext_atto": lambda: from_timm("convnext_atto"),
    "deit_tiny": lambda: from_timm("deit_tiny_distilled_patch16_224", 112, img_size=112),
    "eva02_tiny": lambda: from_timm("eva02_tiny_patch14_224", 112, img_size=112),
    "gmlp_tiny": lambda: from_timm("gmlp_ti16_224", 96, img_size=96),
    "poolformer": lambda: from_timm("poolformerv2_s12"),
    "pvt_v2": lambda: from_timm("pvt_v2_b0"),
    "cait": lambda: from_timm("cait_xxs24_224", 64, img_size=64),
    "swin": lambda: from_torchvision("swin_t", 64),
    "squeezenet": lambda: from_torchvision("squeezenet1_1", 128),
    "alexnet": lambda: from_torchvision("alexnet", 128),
    "bert": lambda: from_transformers("BertForMaskedLM", **TEXT),
    "deberta": lambda: from_transformers(
        "DebertaV2ForSequenceClassification", **TEXT, pooler_hidden_size=256
    ),
    "albert": lambda: from_transformers("AlbertForSequenceClassification", **TEXT),
    "qwen3": lambda: from_transformers("Qwen3ForCausalLM", **DECODER, tie_word_embeddings=True),
    "gemma2": lambda: from_transformers("Gemma2ForCausalLM", **DECODER),
    "mixtral": lambda: from_transformers("MixtralForCausalLM", **DECODER, num_local_experts=4),
    "t5": lambda: from_transformers(
        "T5ForConditionalGeneration",
        d_model=256,
        d_ff=768,
        num_layers=2,
        num_heads=4,
        vocab_size=4000,
        decoder_start_token_id=0,
    ),
    "whisper": whisper,
    "unet": lambda: from_diffusers(
        "UNet2DModel",
        in_channels=4,
        block_out_channels=(64, 64, 128, 128),
        layers_per_block=1,
        out_channels=4,
    ),
    "dit": lambda: from_diffusers(
        "DiTTransformer2DModel",
        torch.randint(1000, (16,)),
        num_attention_heads=4,
        attention_head_dim=64,
        num_layers=4,
    ),
}


def _builder(name, dtype):
    def build():
        return BUILDERS[name]() if dtype == torch.float32 else in_bfloat16(*BUILDERS[name]())

    build.__name__ = f"{name}-{str(dtype).removeprefix('torch.')}"
    return build


LIBRARY_MODELS = [
    _builder(name, dtype) for dtype in (torch.float32, torch.bfloat16) for name in BUILDERS
]
