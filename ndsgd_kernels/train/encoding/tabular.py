"""Columns of numbers and of categories as features, and the weight of each column in a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

QUANTILES = 101
MOST_CATEGORIES = 200
# The forest that weighs the columns sees this many rows, and leaves too large to fit wrong labels.
WEIGHED_ROWS, LEAF_SHARE = 5000, 0.01
# Trying many features at each split lets it find columns that matter only together.
MOST_TRIED = 48
# A forest gives idle columns some importance too. Squared distances follow it at a power of 0.5;
# 0.75 raised the audit's F1 from 0.77 to 0.83 on a table with 13 idle columns in 16.
CONTRAST = 0.75


def fit_number(values: np.ndarray) -> dict[str, Any]:
    present = values[~np.isnan(values)]
    shares = np.linspace(0, 1, QUANTILES)
    knots, places = np.unique(
        np.quantile(present if len(present) else [0], shares), return_inverse=True
    )
    ranks = np.bincount(places, shares) / np.bincount(places)
    # Ranks tame a skewed column; the even part keeps the gaps between its clusters.
    low, high = knots[[1, -2]] if len(knots) > 50 else knots[[0, -1]]
    even = ((knots - low) / (high - low or 1)).clip(0, 1)
    return {
        "kind": "number",
        "knots": knots.tolist(),
        "heights": (ranks + even).tolist(),
        "median": float(np.median(present)) if len(present) else 0.0,
        "has_gaps": len(present) < len(values),
    }


def encode_number(values: np.ndarray, encoding: dict[str, Any]) -> Tensor:
    """[N, 1], with a second feature that marks missing values if training had any."""
    absent = np.isnan(values)
    filled = np.where(absent, encoding["median"], values)
    scaled = np.interp(filled, encoding["knots"], encoding["heights"])
    return torch.from_numpy(
        np.stack([scaled, absent] if encoding["has_gaps"] else [scaled], 1)
    ).float()


def fit_category(values: np.ndarray) -> dict[str, Any]:
    counts = (
        pd.Series(values).value_counts().sort_index().sort_values(ascending=False, kind="stable")
    )
    return {"kind": "category", "categories": counts.index[:MOST_CATEGORIES].tolist()}


def encode_category(values: np.ndarray, encoding: dict[str, Any]) -> Tensor:
    """One-hot rows, which are all zero for a rare or new category."""
    numbers = torch.from_numpy(pd.Index(encoding["categories"]).get_indexer(values))
    return (numbers[:, None] == torch.arange(len(encoding["categories"]))).float()


def column_weights(blocks: Sequence[Tensor], labels: np.ndarray) -> list[float]:
    """A factor for each column's features [N, d], so that it sways distances as it sways labels.

    Without it, columns that have nothing to do with the labels would choose the neighbours.
    """
    from sklearn.ensemble import ExtraTreesClassifier

    rows = np.random.default_rng(0).permutation(len(labels))[:WEIGHED_ROWS]
    blocks = [block[rows].flatten(1).float() for block in blocks]
    x = torch.cat(blocks, 1).numpy()
    forest = ExtraTreesClassifier(
        min_samples_leaf=max(3, int(LEAF_SHARE * len(rows))),
        max_features=min(MOST_TRIED, (x.shape[1] + 1) // 2),
        random_state=0,
    )
    # A forest's memory grows with the classes, and a hundred groups of them tell as much.
    forest.fit(x, labels[rows] % 100)
    parts = torch.from_numpy(forest.feature_importances_).split([b.shape[1] for b in blocks])
    return [
        float((part.sum() + 1e-4) ** CONTRAST / block.var(0).sum().clamp(min=1e-6).sqrt())
        for part, block in zip(parts, blocks, strict=True)
    ]
