"""The data sets, as tensors. Text features take a while to compute, so they are cached."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TEST_ROWS = 5000
POSTS, TEST_POSTS = 4000, 3000


class Data(NamedTuple):
    x: Tensor  # [N, ...]
    y: Tensor  # [N]: the true targets
    x_test: Tensor
    y_test: Tensor


def mnist(root: Path) -> Data:
    from torchvision.datasets import MNIST

    train, test = MNIST(root), MNIST(root, train=False)
    x, x_test = ((each[:, None] - 33.3) / 78.6 for each in (train.data, test.data))
    return Data(x, train.targets, x_test, test.targets)


def cifar(root: Path) -> Data:
    x, y, x_test, y_test = _first_rows(root / "cifar10.npz", "y_train")
    x, x_test = ((each.permute(0, 3, 1, 2).contiguous() - 115.0) / 58 for each in (x, x_test))
    return Data(x, y, x_test, y_test)


def dinov2(root: Path) -> Data:
    """CIFAR-10 as DINOv2's features, at unit variance."""
    x, y, x_test, y_test = _first_rows(root / "cifar10n-worst-dinov2.npz", "y_train_clean")
    return Data(_at_unit_variance(x), y, _at_unit_variance(x_test), y_test)


def crowd_labels(root: Path, name: str) -> Tensor:
    """One of CIFAR-10N's sets of labels."""
    return torch.from_numpy(np.load(root / "cifar10n" / "cifar10n.npz")[name]).long()


def news_tfidf(root: Path) -> Data:
    """20 Newsgroups as the 300 leading directions of its TF-IDF vectors."""

    def embed(posts: list[str]) -> Tensor:
        from sklearn.decomposition import TruncatedSVD
        from sklearn.feature_extraction.text import TfidfVectorizer

        words = TfidfVectorizer(sublinear_tf=True, max_features=30_000, dtype=np.float32)
        axes = TruncatedSVD(300, n_iter=2, random_state=0).fit(words.fit_transform(posts[:POSTS]))
        return torch.from_numpy(axes.transform(words.transform(posts)))

    return _news(root, "news-tfidf.pt", embed)


def news_minilm(root: Path) -> Data:
    """20 Newsgroups as all-MiniLM-L6-v2's embeddings of each subject line and the words after."""

    @torch.no_grad()
    def embed(posts: list[str]) -> Tensor:
        from transformers import AutoModel, AutoTokenizer

        name = "sentence-transformers/all-MiniLM-L6-v2"
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModel.from_pretrained(name)
        subjects = [post.partition("Subject: ")[2].partition("\n")[0] for post in posts]
        bodies = [post.partition("\n\n")[2][:400] for post in posts]
        tokens = tokenizer(
            subjects, bodies, padding=True, truncation=True, max_length=32, return_tensors="pt"
        )
        batches = zip(tokens.input_ids.split(64), tokens.attention_mask.split(64), strict=True)
        sums = [(model(ids, mask)[0] * mask[..., None]).sum(1) for ids, mask in batches]
        return torch.cat(sums)

    return _news(root, "news-minilm.pt", embed)


def friedman(_: Path) -> Data:
    """Friedman's first regression problem: 5 of 10 features matter."""
    from sklearn.datasets import make_friedman1

    x, y = (torch.from_numpy(a).float() for a in make_friedman1(2 * TEST_ROWS, random_state=0))
    x, y = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()
    return Data(x[TEST_ROWS:], y[TEST_ROWS:], x[:TEST_ROWS], y[:TEST_ROWS])


@functools.cache
def _first_rows(file: Path, labels: str) -> Data:
    arrays = np.load(file)
    rows = {"x_train": 10_000, labels: 10_000, "x_test": TEST_ROWS, "y_test": TEST_ROWS}
    x, y, x_test, y_test = (torch.tensor(arrays[key][:count]) for key, count in rows.items())
    return Data(x, y.long(), x_test, y_test.long())


def _at_unit_variance(x: Tensor) -> Tensor:
    return F.normalize(x.float()) * x.shape[1] ** 0.5


def _news(root: Path, cache_name: str, embed: Callable[[list[str]], Tensor]) -> Data:
    from sklearn.datasets import load_files

    cache = root / "cache" / cache_name
    if not cache.exists():
        train, test = (
            load_files(root / "20news" / split, encoding="latin-1") for split in ("train", "test")
        )
        x = _at_unit_variance(embed(train.data[:POSTS] + test.data[:TEST_POSTS]))
        y, y_test = torch.tensor(train.target[:POSTS]), torch.tensor(test.target[:TEST_POSTS])
        cache.parent.mkdir(exist_ok=True)
        torch.save((x[:POSTS], y, x[POSTS:], y_test), cache)
    return Data(*torch.load(cache))
