"""Images and texts as a pretrained encoder's features, each computed once and then cached."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.cache import Cache
from ndsgd_kernels.train.data.samples import digest, digests
from ndsgd_kernels.train.encoding.hub import Checkpoint, find_checkpoint
from ndsgd_kernels.train.files import reading
from ndsgd_kernels.train.launch import World
from ndsgd_kernels.train.progress import progress_bar

if TYPE_CHECKING:
    from ndsgd_kernels.train.encoding.networks import Encoder

BATCH = {"cpu": 8, "cuda": 128}
# Raise it when the same samples and settings come to give other features.
CACHE_FORMAT = 1


def load_encoder(encoding: dict[str, Any]) -> "Encoder":
    """A new copy of the encoder, in eval mode."""
    checkpoint = find_checkpoint(encoding["encoder"])
    if checkpoint.checksum != encoding["checksum"]:
        raise InputError(f"{encoding['encoder']} is not the encoder that the model was trained on")
    # Imported late: transformers takes seconds, and a cached run never needs it.
    from ndsgd_kernels.train.encoding.networks import ImageEncoder, TextEncoder

    with reading(encoding["encoder"]):
        if encoding["takes"] == "text":
            return TextEncoder(checkpoint.folder).eval()
        return ImageEncoder(checkpoint.folder, encoding["side"], encoding["levels"]).eval()


def fit_pretrained(checkpoint: Checkpoint, takes: str, **settings: Any) -> dict[str, Any]:
    identity = {"encoder": checkpoint.name, "checksum": checkpoint.checksum}
    return {"kind": "pretrained", "takes": takes, **identity, **settings}


def embed(samples: np.ndarray, encoding: dict[str, Any]) -> Tensor:
    """The features [N, D] of texts, `Picture`s or an array of images."""
    settings = [CACHE_FORMAT, *(encoding.get(key) for key in ("takes", "side", "levels"))]
    if samples.ndim > 1:
        settings.append(samples.shape[1:])
    cache = Cache(f"features-{encoding['checksum']}-{digest(repr(settings)) % 2**32:08x}")
    is_file = encoding["takes"] == "images" and samples.ndim == 1
    keys = [picture.digest for picture in samples] if is_file else digests(samples).tolist()
    known = cache.get(set(keys))
    if new := {key: place for place, key in enumerate(keys) if key not in known}:
        places = list(new.values())
        if encoding["takes"] == "text":  # Like lengths in a batch need little padding.
            places.sort(key=lambda place: -len(samples[place]))
        for batch, features in _batches(samples, places, encoding):
            found = {keys[place]: row.tobytes() for place, row in zip(batch, features, strict=True)}
            cache.put(found)
            known |= found
    joined = bytearray().join(known[key] for key in keys)
    return torch.frombuffer(joined, dtype=torch.float32).view(len(keys), -1)


def _batches(
    samples: np.ndarray, places: list[int], encoding: dict[str, Any]
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Batches of `places` with their features. The next is read while this one is computed."""
    device = World.current().device
    encoder = load_encoder(encoding).to(device)
    size = BATCH[device.type] * (4 if encoding["takes"] == "text" else 1)
    batches = [places[start : start + size] for start in range(0, len(places), size)]
    with (
        ThreadPoolExecutor(1) as reader,
        progress_bar(total=len(places), desc="Embedding", unit="sample", delay=1) as progress,
    ):
        coming = reader.submit(encoder.inputs, samples[batches[0]])
        for batch, following in zip_longest(batches, batches[1:]):
            x = coming.result()
            if following:
                coming = reader.submit(encoder.inputs, samples[following])
            with reading(f"the samples with {encoding['encoder']}"), torch.inference_mode():
                features = encoder(x.to(device)).cpu()
            if not features.isfinite().all():
                raise InputError(f"{encoding['encoder']} gives features that are not finite")
            yield batch, features.numpy()
            progress.update(len(batch))
