"""Judges class labels by each row's neighbours and by a linear fit, without the row's own label.

The labels are hidden in five folds. In each fold the rows hold beliefs about their classes, which
start as the visible labels. A round turns the beliefs into evidence, fits the label model on the
rows whose labels were hidden, and takes its posterior as the next, cleaner beliefs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ndsgd_kernels.noisy_labels.auditing.candidates import (
    MOST_DENSE_CLASSES,
    AllClasses,
    Shortlists,
)
from ndsgd_kernels.noisy_labels.auditing.graph import Graph
from ndsgd_kernels.noisy_labels.auditing.label_model import TINY, LabelFitter, LabelModel

FOLDS = 5
ROUNDS = 3
# Copies of a row are hidden together, or they would vouch for each other's label. A larger group
# is taken for distinct samples with coarse features.
MOST_COPIES = 8
# A share of the votes below this counts about as none.
FAINT_VOTE = 0.02
# In nats of log-likelihood, over guessing by the labels' frequencies.
LEAST_SKILL = 5.0
# On CIFAR-10's pixels the surest rows' doubt is 0.2 to 0.3, and 30% of clean labels seem wrong.
MOST_SURE_DOUBT = 0.15
# A class is judged only if the features pick out this share of the rows that carry its label.
LEAST_RECOGNISED = 0.02


class Judgement(NamedTuple):
    classes: Tensor  # [M, N]: each row's candidates; K stands for all the others
    model: LabelModel
    posterior: Tensor  # [M, N]: P(candidate | x, label)
    score: Tensor  # [N]: the probability that the label is wrong
    recognised: Tensor  # [K]: whether labels of that class are judged
    has_skill: bool  # whether the evidence predicts the labels at all
    reason: str | None  # why the scores cannot be relied on


def judge_classes(
    graph: Graph,
    labels: Tensor,
    count: int,
    opinions: Sequence[Tensor] = (),
    trusted: Tensor | None = None,
) -> Judgement:
    """Judge `labels` [N], which are below `count` or -1 for none.

    `opinions` are further logits [N, K] to weigh. If they or the graph were fitted to some of the
    labels, `trusted` [N] marks the other rows.
    """
    labelled = labels >= 0
    trusted = labelled if trusted is None else trusted & labelled
    candidates = _candidates(graph, labels, count, opinions)
    fitter = LabelFitter(candidates, labels, trusted)
    shares = fitter.sizes / fitter.sizes.sum()
    is_given = candidates.classes == labels
    fixed = [
        candidates.select(logits) - logits.mean(1) * _listed(candidates) for logits in opinions
    ]
    fold = _folds(graph, labels)
    visible = fold != torch.arange(FOLDS)[:, None, None]
    own_fold = fold.expand(1, *is_given.shape)

    beliefs = (is_given & visible).float()
    weights = beliefs.new_ones(4 + len(fixed))
    for number in range(ROUNDS):
        evidence = _evidence(graph, candidates, beliefs)
        unbiased = torch.stack([kind.gather(0, own_fold)[0] for kind in evidence] + fixed)
        totals = candidates.totals(beliefs).mean(0) + 1
        base = candidates.log_sizes + candidates.lookup((totals / totals.mean()).log())
        model = fitter.fit(unbiased, base, weights)
        weights = model.weights
        if number + 1 < ROUNDS:
            logits = model.emission.log() * visible + base
            for weight, kind in zip(weights.tolist(), evidence + fixed, strict=True):
                logits.add_(kind, alpha=weight * model.sharpness)
            del evidence
            beliefs = logits.softmax(1)

    found = labels[((model.prior > 0.5) & is_given).any(0)].bincount(minlength=count)
    recognised = found > LEAST_RECOGNISED * fitter.sizes
    posterior = model.posterior().where(recognised[labels] | ~labelled, is_given)
    score = (posterior * ~is_given).sum(0).clamp(max=1) * labelled

    # Against the labels themselves, the prior is at its best before it is sharpened.
    prior = (torch.tensordot(weights, unbiased, 1) + base).softmax(0)
    gains = ((prior * model.emission).sum(0) / shares[labels]).clamp(min=TINY).log()
    has_skill = bool(gains[trusted].sum() > LEAST_SKILL and recognised.sum() >= 2)
    reason = None
    if not has_skill:
        reason = "the features do not tell the classes apart"
    elif model.sure_doubt > MOST_SURE_DOUBT:
        reason = (
            "the classes overlap so much in the features that a wrong label looks like a hard row"
        )
    return Judgement(candidates.classes, model, posterior, score, recognised, has_skill, reason)


def _listed(candidates: AllClasses) -> Tensor:
    return candidates.classes < candidates.count


def _candidates(graph: Graph, labels: Tensor, count: int, opinions: Sequence[Tensor]) -> AllClasses:
    if count <= MOST_DENSE_CLASSES:
        return AllClasses(count, graph.neighbours)
    proposals = [logits.argmax(1, keepdim=True) for logits in opinions]
    support = F.pad(torch.add(*graph.weights), (len(proposals), 0), value=10.0)
    proposals.append(labels[graph.neighbours])
    return Shortlists(count, graph.neighbours, labels, torch.cat(proposals, 1), support)


def _folds(graph: Graph, labels: Tensor) -> Tensor:
    """Each row's fold [N]. Every class is dealt out evenly, so that a rare one stays visible."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = order[labels[order].argsort(stable=True)]
    fold = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)) % FOLDS)
    group = graph.duplicate_group
    has_few_copies = (group >= 0) & ((group + 1).bincount()[group + 1] <= MOST_COPIES)
    return fold[group].where(has_few_copies, fold)


def _evidence(graph: Graph, candidates: AllClasses, beliefs: Tensor) -> list[Tensor]:
    """Four kinds of support [F, M, N] for each candidate, the linear one first. Zero is neutral."""
    linear = _linear_scores(graph, candidates, beliefs)
    # Far from all the classes every score is small, and their ratios say more.
    relative = linear * (linear.square().mean(1, keepdim=True) + TINY).rsqrt_()
    votes = [candidates.votes(beliefs, weights) for weights in graph.weights]
    for each in votes:
        each.div_(FAINT_VOTE * each.sum(1, keepdim=True) + TINY).add_(1).log_()
    return [linear, relative, *votes]


def _linear_scores(graph: Graph, candidates: AllClasses, beliefs: Tensor) -> Tensor:
    """Each whitened row's reach [F, M, N] along the sum of a class's other whitened rows."""
    mean, matrix, own = graph.whitening
    sums = candidates.class_sums(beliefs, graph.points)
    sums = (sums - candidates.totals(beliefs)[..., None] * mean) @ matrix
    directions = sums @ matrix.T
    products = candidates.products(directions, graph.points)
    products -= candidates.lookup(directions @ mean)
    without_own = products.addcmul(beliefs, own, value=-1)
    squared_lengths = candidates.lookup(sums.square().sum(2))
    # The floor is for a class that has no other row, and whose length is only rounding error.
    floor = 1e-3 * own.mean() + TINY
    lengths = squared_lengths.addcmul(beliefs, products.add_(without_own), value=-1)
    return without_own.mul_(lengths.clamp_(min=floor).rsqrt_()).mul_(_listed(candidates))
