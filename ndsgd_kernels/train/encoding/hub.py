"""Finds a pretrained encoder's files, on the model hub or in a folder."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import MODELS
from ndsgd_kernels.train.files import reading

IMAGE_ENCODER = "facebook/dinov2-small"
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# Settings, vocabularies and safetensors: nothing that could run.
FILES = ("*.json", "*.txt", "*.model", "model.safetensors", "model-*.safetensors")
# About a fifth of English prose is these words, which other languages lack.
ENGLISH = re.compile(r"\b(the|and|of|to|that|it|for|with|you|this|have|not|are|my|from)\b")
LEAST_ENGLISH_WORDS = 0.06
MOST_FOREIGN_LETTERS = 0.005


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub's name with its commit, or the folder's full path
    folder: Path
    checksum: str
    takes: tuple[str, ...]  # "images", "text" or both


def default_text_encoder(texts: Sequence[str]) -> str:
    """The English encoder, which is twice as fast, only where the texts are clearly English."""
    text = " ".join(text[:2000] for text in texts[:: 1 + len(texts) // 2000]).lower()
    foreign = sum(letter.isalpha() for letter in re.findall(r"[^\x00-\x7f]", text))
    is_english = len(ENGLISH.findall(text)) > LEAST_ENGLISH_WORDS * len(text.split())
    is_latin = foreign < MOST_FOREIGN_LETTERS * len(text)
    return ENGLISH_ENCODER if is_english and is_latin else MULTILINGUAL_ENCODER


def find_checkpoint(name: str) -> Checkpoint:
    """`name` is a folder, or the hub's name for a model, perhaps followed by @REVISION."""
    if Path(name).is_dir():
        folder = Path(name).resolve()
        pinned = str(folder)
    else:
        folder = _download(name)
        pinned = f"{name.partition('@')[0]}@{folder.name}"
    files = sorted(file for pattern in FILES for file in folder.glob(pattern))
    names = {file.name for file in files}
    if "config.json" not in names or not any(file.suffix == ".safetensors" for file in files):
        raise InputError(
            f"{name} must hold config.json and model.safetensors, as save_pretrained writes them; "
            "weights in other formats are not loaded, because they can run code"
        )
    hashed = hashlib.sha1(usedforsecurity=False)
    with reading(name):
        for file in files:
            with file.open("rb") as content:
                hashlib.file_digest(content, lambda: hashed)
        is_timm = "pretrained_cfg" in json.loads((folder / "config.json").read_bytes())
    evidence = {
        "images": is_timm or names & {"preprocessor_config.json", "processor_config.json"},
        "text": names & {"tokenizer.json", "tokenizer_config.json", "vocab.txt"},
    }
    takes = tuple(kind for kind, found in evidence.items() if found)
    return Checkpoint(pinned, folder, hashed.hexdigest()[:16], takes)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    fetch = partial(
        snapshot_download,
        repository,
        revision=revision or None,
        allow_patterns=list(FILES),
        ignore_patterns="*/*",
    )
    # A copy that is already here needs no network, and keeps later runs on the same weights.
    with suppress(OSError, ValueError):
        if any((folder := Path(fetch(local_files_only=True))).glob("*.safetensors")):
            return folder
    try:
        return Path(fetch())
    except Exception as error:  # The client has its own errors, and passes on those of httpx.
        raise InputError(
            f"the encoder {name} is no folder, and the model hub did not give it: "
            f"{str(error).strip().partition(chr(10))[0]}\n"
            "Ways out: connect once, so that it is downloaded; pass a folder that holds a copy as "
            f"--model; or train a built-in network from scratch with --model {', '.join(MODELS)}"
        ) from error
