"""Turns samples into a model's inputs.

An encoding is a dictionary of plain values and tensors. It is fitted on the training split and
stored with the model, so that new samples are read the same way. An empty one passes arrays on.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import MODELS, Config
from ndsgd_kernels.train.data.samples import Column
from ndsgd_kernels.train.encoding import hub, pixels, pretrained, tabular, words
from ndsgd_kernels.train.launch import World

Encoding = dict[str, Any]


def fit_and_encode(
    columns: Sequence[Column], rows: np.ndarray, labels: np.ndarray, config: Config
) -> tuple[Encoding, Tensor]:
    """The encoding that fits the training `rows` and their `labels`, and all samples in it."""
    chosen = hub.find_checkpoint(config.model) if config.model not in (None, *MODELS) else None
    media = [column.medium for column in columns if column.medium]
    if chosen and not set(chosen.takes) & set(media):
        raise InputError(
            f"--model {config.model} takes {' or '.join(chosen.takes) or 'no images or text'}, and "
            f"the data holds {' and '.join(sorted(set(media))) or 'neither images nor text'}"
        )
    if config.fine_tune and (len(columns) > 1 or not media):
        raise InputError("--fine-tune needs images or texts, and in a table no other column")
    parts = [_fit(column, rows, config, chosen) for column in columns]
    for column, part in zip(columns, parts, strict=True):
        if part or column.name:
            part["holds"] = column.kind
        if column.name:
            part |= {"column": column.name, "spelling": column.spelling}
        _share_embedding(column, part)
    blocks = [_encode(column, part) for column, part in zip(columns, parts, strict=True)]
    if len(columns) == 1 and columns[0].kind not in ("number", "category"):
        return parts[0], blocks[0]
    weights = tabular.column_weights([block[rows] for block in blocks], labels)
    return {"kind": "table", "parts": parts, "weights": weights}, _joined(blocks, weights)


def encode(columns: Sequence[Column], encoding: Encoding) -> Tensor:
    """Features [N, D], pixels [N, C, H, W], or for an encoder that is fine-tuned its inputs."""
    blocks = [_encode(c, part) for c, part in zip(columns, parts_of(encoding), strict=True)]
    return _joined(blocks, encoding["weights"]) if "weights" in encoding else blocks[0]


def parts_of(encoding: Encoding) -> list[Encoding]:
    """The encoding of each column."""
    return encoding.get("parts", [encoding])


def _fit(
    column: Column, rows: np.ndarray, config: Config, chosen: hub.Checkpoint | None
) -> Encoding:
    if column.kind == "number":
        return tabular.fit_number(column.values[rows])
    if column.kind == "category":
        return tabular.fit_category(column.values[rows])
    takes, is_first_format = column.medium, config.began_under == 1
    # These options are about pixels, so they ask for a network that learns from pixels.
    wants_pixels = takes == "images" and (config.augment or config.image_size)
    by_default = column.kind != "array" and not (is_first_format or wants_pixels)
    if takes and (chosen or config.fine_tune or (by_default and config.model is None)):
        if not chosen or takes not in chosen.takes:
            name = (
                hub.IMAGE_ENCODER
                if takes == "images"
                else hub.default_text_encoder(column.values[rows])
            )
            chosen = hub.find_checkpoint(name)
        settings: Encoding = {"fine_tuned": config.fine_tune}
        if takes == "images":
            settings |= {"side": config.image_size, "levels": pixels.levels_of(column.values)}
        return pretrained.fit_pretrained(chosen, takes, **settings)
    if column.kind == "text":
        splitter = words.spaced_letters if is_first_format else words.any_script
        return words.fit_words(column.values[rows], splitter.__name__)
    if column.kind == "images":
        levels = None if is_first_format else pixels.levels_of(column.values)
        return pixels.fit_pixels(column.values[rows], config.image_size) | {"levels": levels}
    return {}


def _encode(column: Column, encoding: Encoding) -> Tensor:
    values = column.values
    match encoding.get("kind"):
        case "number":
            return tabular.encode_number(values, encoding)
        case "category":
            return tabular.encode_category(values, encoding)
        case "text":
            return words.encode_words(values, encoding)
        case "images":
            return pixels.read_pixels(
                values, encoding["mode"], encoding["size"], encoding["levels"]
            )
        case "pretrained" if encoding["fine_tuned"]:
            return pretrained.load_encoder(encoding).inputs(values)
        case "pretrained":
            return pretrained.embed(values, encoding)
    return torch.from_numpy(values).movedim(-1, 1)


def _share_embedding(column: Column, encoding: Encoding) -> None:
    """Each rank puts its share into the cache, where the others then find it."""
    world = World.current()
    if world.size > 1 and encoding.get("kind") == "pretrained" and not encoding["fine_tuned"]:
        pretrained.embed(column.values[world.rank :: world.size], encoding)
        torch.distributed.barrier()


def _joined(blocks: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.cat([b.flatten(1) * weight for b, weight in zip(blocks, weights, strict=True)], 1)
