"""Estimates the noise matrix and each sample's true class from predictions and noisy labels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

RATE_STEP = 0.02
# The sharpness that fitted best ranged from 2 on clean labels to 64 at 60% noise.
SHARPNESS = [2 ** (i / 4) for i in range(29)]
# Rates whose held-out log-likelihoods lie within this many nats fit equally well.
TIE = 1.0
ROUNDS = 4
BALANCING_STEPS = 30
# The share of a class that must surely go to one other class to count as that class's own noise.
CONCENTRATED = 0.15
# Past a half, the wrong label would be the commoner one.
HIGHEST_CLASS_FLOOR = 0.45


class LabelModel(NamedTuple):
    rate: float  # the expected share of wrong labels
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
    floor, class_floors = _rate_floors(logits[held_out], labels[held_out])
    grid = torch.arange(min(floor, 1 - 1 / classes), 1 - 0.99 / classes, RATE_STEP)
    candidates = grid.to(logits)[:, None].maximum(class_floors)
    guess = logits.argmax(1)
    for _ in range(ROUNDS):
        counts = torch.bincount(guess * classes + labels, minlength=classes**2).view(classes, -1)
        move = (counts + 0.5) * (1 - stay)
        move /= move.sum(1, keepdim=True)
        fits = [
            _best_sharpness(roots[held_out], labels[held_out], stay.lerp(move, rates[:, None]))
            for rates in candidates
        ]
        best = max(likelihood for likelihood, _ in fits)
        lowest = next(n for n, (likelihood, _) in enumerate(fits) if likelihood >= best - TIE)
        rates, sharpness = candidates[lowest], fits[lowest][1]
        matrix = stay.lerp(move, rates[:, None])
        prior = _balanced(sharpness * _log_overlap(roots, matrix), matrix.T[labels])
        guess = prior.argmax(1)
    posterior = (prior + matrix.T[labels].log()).softmax(1)
    return LabelModel(float(rates[guess].mean()), matrix, posterior)


def _rate_floors(logits: Tensor, labels: Tensor) -> tuple[float, Tensor]:
    """The least noise there is in all, and in each class: what contradicts the surest predictions.

    The likelihood alone cannot tell pair noise from classes that overlap. A hard class also has
    many errors, so a class gets a floor of its own only when they point at one other class.
    """
    confidence, predicted = logits.log_softmax(1).max(1)
    order = confidence.argsort(descending=True, stable=True)
    predicted, labels = predicted[order], labels[order]
    share, count = _surest(predicted != labels)
    class_floors = logits.new_zeros(logits.shape[1])
    for number in predicted.unique():
        given = labels[predicted == number]
        class_share, class_count = _surest(given != number)
        sure = given[:class_count]
        commonest = sure[sure != number].bincount(minlength=1).max() / class_count
        if commonest - class_count**-0.5 > CONCENTRATED:
            class_floors[number] = min(class_share, HIGHEST_CLASS_FLOOR)
    return max(0.0, share - count**-0.5), class_floors


def _surest(wrong: Tensor) -> tuple[float, int]:
    """The share of `wrong` in the prefix with the lowest upper bound on it, and its length.

    This is best bin estimation (Garg et al. 2021). With a narrower bound, a few lucky samples at
    the head often win, and hide 40% of pair noise.
    """
    count = torch.arange(1, len(wrong) + 1, device=wrong.device)
    share = wrong.cumsum(0) / count
    best = int((share + 2 * count.rsqrt()).argmin())
    return float(share[best]), best + 1


def _balanced(prior: Tensor, emitted: Tensor) -> Tensor:
    """Shift each class's logits until its share agrees with the labels, by EM.

    Sharpening alone would hand a rare or slowly learnt class to its neighbours.
    """
    tiny = torch.finfo(prior.dtype).tiny
    for _ in range(BALANCING_STEPS):
        before = prior.softmax(1)
        after = F.normalize(before * emitted, p=1, eps=tiny)
        prior = prior + ((after.sum(0) + tiny) / (before.sum(0) + tiny)).log()
    return prior


def _log_overlap(roots: Tensor, matrix: Tensor) -> Tensor:
    return (roots @ matrix.sqrt().T).clamp(min=torch.finfo(roots.dtype).tiny).log()


def _best_sharpness(roots: Tensor, labels: Tensor, matrix: Tensor) -> tuple[float, float]:
    """The highest log-likelihood of the labels over SHARPNESS, and the value that gives it."""
    overlap, emitted = _log_overlap(roots, matrix), matrix.T[labels]
    likelihoods = [((s * overlap).softmax(1) * emitted).sum(1).log().sum() for s in SHARPNESS]
    likelihood, best = torch.stack(likelihoods).max(0)
    return float(likelihood), SHARPNESS[best]
