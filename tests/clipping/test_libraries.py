"""Unmodified models of Hugging Face, PEFT and torchvision, with their dropout and own losses."""

import pytest
import torch
from torch.nn import functional as F

import ndsgd_kernels as nk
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


@pytest.mark.filterwarnings("ignore:.*general rule")
@pytest.mark.parametrize("use_cache", [False, True])
def test_flattened_documents(use_cache):
    """With a cache, transformers lets the documents attend to each other: they still get a norm."""
    model = llama(use_cache=use_cache).train()
    lengths = torch.tensor([3, 5, 2, 4])
    rows = [{"input_ids": torch.randint(1, 20, (length,)).tolist()} for length in lengths]
    batch = hf.DataCollatorWithFlattening()(rows)
    logits, labels = model(**batch).logits[0, :-1], batch["labels"][0, 1:]
    tokens = F.cross_entropy(logits, labels, reduction="none") / (labels >= 0).sum()
    losses = 4 * torch.zeros(4).index_add(0, torch.repeat_interleave(lengths)[:-1], tokens)
    truth.check_backward(model, truth.gradients_of(model, losses), lambda _: model(**batch).loss)


def test_clip():
    text = SIZES | {"intermediate_size": 8, "eos_token_id": 1, "bos_token_id": 0}
    vision = SIZES | {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=6))
    ids, images = torch.randint(20, (6, LENGTH)), torch.randn(10, 3, 8, 8)
    _, clipper = truth.attached(model)
    model(input_ids=ids, pixel_values=images[:6], return_loss=True).loss.backward()
    assert len(clipper.norms) == 6
    assert not any("general" in rule for rule in clipper.report().values())
    model.zero_grad()
    logits = model(input_ids=ids, pixel_values=images).logits_per_image
    with pytest.raises(nk.ClippingError, match="'pixel_values'"):
        F.cross_entropy(logits, torch.randint(6, (10,))).backward()


def detector(kind, frozen):
    detection = torchvision.models.detection
    backbone = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 8, 8).requires_grad_(not frozen), torch.nn.Conv2d(4, 4, 1)
    )
    backbone.out_channels = 4
    anchors = detection.rpn.AnchorGenerator([[8, 16]], [[1.0]])
    if kind == "RetinaNet":
        return detection.RetinaNet(backbone, 3, 32, 32, anchor_generator=anchors)
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=anchors,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
    )


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", ["FasterRCNN", "RetinaNet"])
def test_detectors(kind, frozen):
    model, images = detector(kind, frozen), [torch.rand(3, size, size) for size in (32, 24, 40)]
    boxes = torch.tensor([[2.0, 2, 12, 14], [8, 6, 22, 20], [1, 9, 10, 20]])
    targets = [{"boxes": boxes[:n], "labels": torch.ones(n).long()} for n in (1, 3, 2)]
    counts = {"rpn": [], "roi_heads": []}

    def counting(sampler, found):
        def sample(labels):
            masks = sampler(labels)
            found.append(sum(int(each[0].sum()) for each in masks))
            return masks

        return sample

    for name in counts if kind == "FasterRCNN" else ():
        part = getattr(model, name)
        part.fg_bg_sampler = counting(part.fg_bg_sampler, counts[name])
    alone = [model([image], [target]) for image, target in zip(images, targets, strict=True)]

    def share(name, sample):
        """Faster R-CNN's losses are means over the batch's anchors, or over its regions."""
        found = counts["rpn" if "rpn" in name or "objectness" in name else "roi_heads"]
        return 3 * found[sample] / sum(found) if found else 1

    losses = [sum(share(n, i) * loss for n, loss in each.items()) for i, each in enumerate(alone)]
    assert kind == "RetinaNet" or len(set(counts["roi_heads"])) > 1
    clipper = truth.check_backward(
        model, truth.gradients_of(model, losses), lambda _: sum(model(images, targets).values())
    )
    assert not any("general" in rule for rule in clipper.report().values())
