"""Pretrained models as modules from one tensor of raw inputs to features [B, D]."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.images import Levels
from ndsgd_kernels.train.encoding.pixels import read_pixels

# What the default English encoder was made for; attention costs the square of it.
MOST_TOKENS = 256
MOST_LETTERS_A_TOKEN = 40
PADDING = -1
SAFELY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def is_bfloat16_fast(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


class Encoder(nn.Module):
    """`inputs` turns samples into the tensor that `forward` takes."""

    def __init__(self, folder: Path, tower: str) -> None:
        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model, loading = transformers.AutoModel.from_pretrained(
            folder, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **SAFELY
        )
        # A classifier's checkpoint has no pooler, and transformers would leave a random one.
        self.has_pooler = not any("pooler" in key for key in loading["missing_keys"])
        if missing := [key for key in loading["missing_keys"] if "pooler" not in key]:
            raise InputError(f"{folder} lacks weights that its model needs, such as {missing[0]}")
        if self.model.config.is_encoder_decoder:
            self.model = self.model.get_encoder()
        # Models like CLIP hold one network for images and one for text.
        self.model = getattr(self.model, tower, self.model)

    def inputs(self, samples: np.ndarray) -> Tensor:
        raise NotImplementedError

    def features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=is_bfloat16_fast(x.device)):
            return self.features(x).float()


class ImageEncoder(Encoder):
    """Takes pixels from 0 to 255, [B, 3, H, W]. Images are scaled whole, so no edge is cut off."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, folder: Path, side: int | None, levels: Levels | None) -> None:
        super().__init__(folder, "vision_model")
        mean, deviation, usual_side = _pixel_settings(folder)
        self.side, self.levels = side or usual_side, levels
        for name, values in (("mean", mean), ("deviation", deviation)):
            self.register_buffer(name, 255 * torch.tensor(values).view(-1, 1, 1), persistent=False)

    def inputs(self, samples: np.ndarray) -> Tensor:
        return read_pixels(samples, "RGB", (self.side, self.side), self.levels)

    def features(self, x: Tensor) -> Tensor:
        output = self.model(pixel_values=(x - self.mean) / self.deviation)
        if self.has_pooler and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))


def _pixel_settings(folder: Path) -> tuple[Sequence[float], Sequence[float], int]:
    """The mean, the deviation and the side of the images that the model was trained on."""
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **SAFELY)
    if timm := getattr(processor, "data_config", None):
        return timm["mean"], timm["std"], timm["input_size"][-1]
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    side = size.get("height") or size.get("shortest_edge")
    if not processor.do_normalize:
        return [0.0], [1.0], side
    return processor.image_mean, processor.image_std, side


class TextEncoder(Encoder):
    """Takes token numbers [B, T], padded with -1, and averages the tokens' features."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "text_model")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **SAFELY)
        # RoBERTa keeps two positions for itself.
        positions = getattr(self.model.config, "max_position_embeddings", 0) - 2
        most = min(MOST_TOKENS, self.tokenizer.model_max_length)
        self.most_tokens = min(most, positions) if positions > 0 else most

    def inputs(self, samples: np.ndarray) -> Tensor:
        # Some tokenisers give nothing for an empty text.
        texts = [text[: MOST_LETTERS_A_TOKEN * self.most_tokens].strip() or "." for text in samples]
        tokens = self.tokenizer(texts, truncation=True, max_length=self.most_tokens)["input_ids"]
        rows = [torch.tensor(row) for row in tokens]
        return pad_sequence(rows, batch_first=True, padding_value=PADDING)

    def features(self, x: Tensor) -> Tensor:
        x = x[:, : int((x != PADDING).sum(1).max())]
        present = x != PADDING
        ids = torch.where(present, x, self.tokenizer.pad_token_id or 0)
        hidden = self.model(input_ids=ids, attention_mask=present.long()).last_hidden_state
        return (hidden * present[..., None]).sum(1) / present.sum(1, keepdim=True)
