"""Texts as 300-dimensional vectors with no download: TF-IDF, then a truncated SVD."""

import re
import sys
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ndsgd_kernels.train.files import reading

DIMENSIONS = 300
WORDS = 30_000
# Thai, Lao, Myanmar, Khmer, kana and Han, which put no spaces between words.
UNSPACED = (
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)


def any_script(text: str) -> list[str]:
    """Words of two letters or more; in scripts without spaces, each letter and each pair."""
    text = text.lower()
    if text.isascii():
        return spaced_letters(text)
    runs = re.findall(f"{UNSPACED}+", text)
    pieces = [
        run[n : n + size] for run in runs for size in (1, 2) for n in range(len(run) - size + 1)
    ]
    return _word().findall(re.sub(UNSPACED, " ", text)) + pieces


def spaced_letters(text: str) -> list[str]:
    """How models of format 1 split all text."""
    return re.findall(r"\w\w+", text.lower())


SPLITTERS = {splitter.__name__: splitter for splitter in (any_script, spaced_letters)}


@cache
def _word() -> re.Pattern[str]:
    # Indic vowel signs are marks, which \w leaves out.
    letters = map(chr, range(min(sys.maxunicode, 0x1FFFF)))
    marks = "".join(letter for letter in letters if unicodedata.category(letter)[0] == "M")
    return re.compile(rf"\w[\w{marks}]+")


def fit_words(texts: Iterable[str], splitter: str) -> dict[str, Any]:
    """The vocabulary and each word's vector, fitted on `texts`."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.utils.extmath import randomized_svd

    weights = TfidfVectorizer(
        analyzer=SPLITTERS[splitter], sublinear_tf=True, max_features=WORDS, dtype=np.float32
    )
    with reading("the texts"):
        matrix = weights.fit_transform(texts)
    axes = randomized_svd(matrix, min(DIMENSIONS, *matrix.shape), n_iter=2, random_state=0)[2]
    vectors = torch.from_numpy(axes.T * weights.idf_[:, None]).half().contiguous()
    words = weights.get_feature_names_out().tolist()
    # A small corpus has fewer dimensions than that.
    vectors = F.pad(vectors, (0, DIMENSIONS - len(axes)))
    return {"kind": "text", "splitter": splitter, "words": words, "vectors": vectors}


def encode_words(texts: Iterable[str], encoding: dict[str, Any]) -> Tensor:
    """[N, 300], at unit length."""
    from sklearn.feature_extraction.text import CountVectorizer

    counts = CountVectorizer(
        analyzer=SPLITTERS[encoding["splitter"]], vocabulary=encoding["words"], dtype=np.float32
    ).transform(texts)
    counts.data = 1 + np.log(counts.data)
    return F.normalize(torch.from_numpy(counts @ encoding["vectors"].float().numpy()))
