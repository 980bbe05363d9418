"""Estimates the noise matrix and each sample's true class from predictions and noisy labels."""

from typing import NamedTuple

import torch
from torch import Tensor

RATE_STEP = 0.02
# The sharpness that fitted best ranged from 2 on clean labels to 64 at 60% noise.
SHARPNESS = [2 ** (i / 4) for i in range(29)]
# Rates whose held-out log-likelihoods lie within this many nats fit equally well.
TIE = 1.0
ROUNDS = 4


class LabelModel(NamedTuple):
    rate: float
    matrix: Tensor
    posterior: Tensor


def fit_label_model(logits: Tensor, labels: Tensor, held_out: Tensor) -> LabelModel:
    """Fit P(label | x) = Σ_c P(c | x)·matrix[c, label], and return P(c | x, label) as [N, K].

    `logits` [N, K] come from a model trained on the noisy labels outside the mask `held_out`. It
    predicts the noisy label, so a sample of class c gets about row c of the matrix: P(c | x) is
    taken as a power of the Bhattacharyya overlap between the two. Where wrong labels go is counted
    on all samples; how many there are, and the power, are fitted on the held-out ones.
    """
    classes = logits.shape[1]
    stay = torch.eye(classes, device=logits.device)
    roots = (logits.log_softmax(1) / 2).exp()
    floor = _rate_floor(logits[held_out], labels[held_out])
    rates = torch.arange(min(floor, 1 - 1 / classes), 1 - 0.99 / classes, RATE_STEP).tolist()
    guess = logits.argmax(1)
    for _ in range(ROUNDS):
        counts = torch.bincount(guess * classes + labels, minlength=classes**2).view(classes, -1)
        move = (counts + 0.5) * (1 - stay)
        move /= move.sum(1, keepdim=True)
        fits = [
            _best_sharpness(roots[held_out], labels[held_out], stay.lerp(move, rate))
            for rate in rates
        ]
        best = max(likelihood for likelihood, _ in fits)
        rate, sharpness = next(
            (rate, sharpness)
            for rate, (likelihood, sharpness) in zip(rates, fits, strict=True)
            if likelihood >= best - TIE
        )
        matrix = stay.lerp(move, rate)
        prior = sharpness * _log_overlap(roots, matrix)
        guess = prior.argmax(1)
    return LabelModel(rate, matrix, (prior + matrix.T[labels].log()).softmax(1))


def _rate_floor(logits: Tensor, labels: Tensor) -> float:
    """How often the labels contradict even the surest predictions, less one standard error.

    The likelihood alone cannot tell pair noise from classes that overlap. How many predictions
    count as sure is chosen as in best bin estimation (Garg et al. 2021).
    """
    confidence, predicted = logits.log_softmax(1).max(1)
    wrong = (predicted != labels)[confidence.argsort(descending=True, stable=True)]
    count = torch.arange(1, len(labels) + 1, device=labels.device)
    share = wrong.cumsum(0) / count
    best = (share + count.rsqrt()).argmin()
    return max(0.0, float((share - (share * (1 - share) / count).sqrt())[best]))


def _log_overlap(roots: Tensor, matrix: Tensor) -> Tensor:
    return (roots @ matrix.sqrt().T).clamp(min=torch.finfo(roots.dtype).tiny).log()


def _best_sharpness(roots: Tensor, labels: Tensor, matrix: Tensor) -> tuple[float, float]:
    """The highest log-likelihood of the labels over SHARPNESS, and the value that gives it."""
    overlap, emitted = _log_overlap(roots, matrix), matrix.T[labels]
    likelihoods = [((s * overlap).softmax(1) * emitted).sum(1).log().sum() for s in SHARPNESS]
    likelihood, best = torch.stack(likelihoods).max(0)
    return float(likelihood), SHARPNESS[best]
