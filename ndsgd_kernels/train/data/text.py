"""Text files as 300-dimensional vectors: TF-IDF, then a truncated SVD, at unit length."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.dataset import reading

DIMENSIONS = 300
WORDS = 30_000
ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]


def read_text(file: Path) -> str:
    with reading(file):
        text = charset_normalizer.from_path(file, cp_isolation=ENCODINGS).best()
    if text is None:
        raise InputError(f"{file} is not a text file, or is damaged")
    return unicodedata.normalize("NFKC", str(text))


def text_encoding(texts: Sequence[str], source: Path) -> dict[str, Any]:
    """The vocabulary and each word's vector, fitted on `texts`."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.utils.extmath import randomized_svd

    weights = TfidfVectorizer(sublinear_tf=True, max_features=WORDS, dtype=np.float32)
    with reading(source):
        matrix = weights.fit_transform(texts)
    axes = randomized_svd(matrix, min(DIMENSIONS, *matrix.shape), n_iter=2, random_state=0)[2]
    vectors = torch.from_numpy(axes.T * weights.idf_[:, None]).half().contiguous()
    words = weights.get_feature_names_out().tolist()
    # A small corpus has fewer dimensions than that.
    vectors = F.pad(vectors, (0, DIMENSIONS - len(axes)))
    return {"kind": "text", "words": words, "vectors": vectors}


def encode_texts(texts: Sequence[str], encoding: dict[str, Any]) -> Tensor:
    from sklearn.feature_extraction.text import CountVectorizer

    counts = CountVectorizer(vocabulary=encoding["words"], dtype=np.float32).transform(texts)
    counts.data = 1 + np.log(counts.data)
    return F.normalize(torch.from_numpy(counts @ encoding["vectors"].float().numpy()))
