"""Tells wrong labels from hard rows: a model of each row's true class, and of the noise on it.

P(label | x) = Σ_c prior(c | x) · P(label | c). The prior is a softmax over a weighted sum of a few
kinds of evidence, none of which has seen the row's own label. Tensors are [M, N], as in
candidates.py.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.noisy_labels.auditing.candidates import AllClasses

# The few weights are fitted on about this many rows, with this ridge.
FITTED_ROWS = 10_000
RIDGE = 0.1
NEWTON_STEPS = 4
EM_STEPS = 3
# A row is sure if its doubt is below about SURE_DOUBT, or among the lowest SURE_SHARE.
SURE_DOUBT = 0.02
SURE_SHARE = 0.2
LEAST_RATE = 1e-4
# The strengths of shrinkage that are tried, in rows.
STRENGTHS = 2.0 ** torch.arange(-1, 13, dtype=torch.float64)
# Margins with no gap between the classes are half-normal, and have a separation of 3.5.
NO_GAP = 4.0
# In nats: the mean margin that the widest gap can vouch for.
WIDEST_MARGIN = 11.5
# CIFAR-10N's sets get the easier half of the images wrong 0.35 to 0.75 times as often as all.
EASY_ERRORS = 0.25
TINY = 1e-30


class LabelModel(NamedTuple):
    weights: Tensor  # [P]: of each kind of evidence, for the most likely labels
    sharpness: float  # the further factor on them that the gap between the classes asks for
    prior: Tensor  # [M, N]: P(candidate | x)
    emission: Tensor  # [M, N]: P(the row's label | candidate), or 1 for a row without a label
    sure_doubt: float  # the mean of 1 - max prior, over the rows that measured the noise
    sure_rows: float  # how many those were

    def posterior(self) -> Tensor:
        """P(candidate | x, label), as [M, N]."""
        return _normalised(self.prior * self.emission)


class LabelFitter:
    """Fits models to `labels` [N], with -1 for none.

    Only the `trusted` rows [N] set the weights and the rates of noise. The evidence of the others
    may have seen their labels, so they only show where the wrong labels go.
    """

    def __init__(self, candidates: AllClasses, labels: Tensor, trusted: Tensor) -> None:
        self.candidates, self.labels, self.trusted = candidates, labels, trusted
        self.labelled = labels >= 0
        self.sizes = labels[self.labelled].bincount(minlength=candidates.count)
        pairs, self.pair_of = candidates.pairs(labels.clamp(min=0))
        self.pair_class, self.pair_label = pairs // candidates.count, pairs % candidates.count
        rows = trusted.nonzero()[:, 0]
        self.fitted = rows[:: -(-len(rows) // FITTED_ROWS)]

    def fit(self, evidence: Tensor, base: Tensor, weights: Tensor) -> LabelModel:
        """Improve the `weights` [P] of `evidence` [P, M, N], which add to the logits `base` [M, N].

        The first kind of evidence must be linear in the features.
        """
        # A label that is a candidate only because it is the label must fare like an unlisted class.
        some = evidence[..., self.fitted] * self.candidates.blind, base[:, self.fitted]
        model = self._model(evidence, base, weights)
        for _ in range(2):
            weights = _most_likely(*some, model.emission[:, self.fitted], weights)
            model = self._model(evidence, base, weights)
        return model

    def _model(self, evidence: Tensor, base: Tensor, weights: Tensor) -> LabelModel:
        scores = torch.tensordot(weights, evidence, 1)
        parts = (scores + base, evidence[0], self.candidates.classes, self.labels)
        sharpness = _sharpness(*(part[..., self.fitted] for part in parts))
        prior = base.add(scores, alpha=sharpness).softmax(0)

        # The noise is measured where the class is not in doubt. Elsewhere a disagreement may as
        # well be the fault of the features.
        is_class = self.candidates.classes < self.candidates.count
        confidence = (prior * is_class).amax(0)
        doubt = 1 - confidence
        scale = doubt[self.fitted].quantile(SURE_SHARE).clamp(min=SURE_DOUBT)
        sureness = (-doubt / scale).exp() * self.labelled
        # Starting from the likeliest class, EM comes down from the highest rate that could hold.
        posterior = _normalised((prior == confidence).float())
        for _ in range(EM_STEPS):
            emission = self._emission(posterior * sureness)
            posterior = _normalised(prior * emission)
        sureness *= self.trusted
        sure_doubt = float((sureness * doubt).sum() / sureness.sum())
        emission = emission.where(self.labelled, 1)
        return LabelModel(weights, sharpness, prior, emission, sure_doubt, float(sureness.sum()))

    def _emission(self, counts: Tensor) -> Tensor:
        """P(label | candidate) [M, N], from how much [M, N] each row counts for each candidate."""
        true, label, classes = self.pair_class, self.pair_label, self.candidates.count
        stays = true == label
        # The candidate that stands for all unlisted classes takes the average.
        pairs = self._by_pair(counts) * (true < classes)
        trusted = pairs
        if not torch.equal(self.trusted, self.labelled):
            trusted = self._by_pair(counts * self.trusted) * (true < classes)

        outcomes = torch.bincount(2 * true + stays, trusted, minlength=2 * classes + 2)
        rate = (outcomes[::2].sum() / (outcomes.sum() + TINY)).clamp(LEAST_RATE, 1 - LEAST_RATE)
        overall = torch.stack([rate, 1 - rate]).repeat(classes + 1)
        rates = _shrunk(outcomes, torch.arange(len(outcomes)) // 2, overall)[::2][true]

        moved = pairs * ~stays
        arrivals = torch.bincount(label, moved, minlength=classes + 1)
        arrivals[:-1] += rate * self.sizes + TINY
        usual = arrivals[label] / (arrivals.sum() - arrivals[true]).clamp(min=TINY)
        emission = torch.where(stays, 1 - rates, rates * _shrunk(moved, true, usual))
        return emission.float().clamp(min=TINY).take(self.pair_of)

    def _by_pair(self, counts: Tensor) -> Tensor:
        pairs = len(self.pair_class)
        return torch.bincount(self.pair_of.flatten(), counts.flatten(), minlength=pairs).double()


def _shrunk(counts: Tensor, groups: Tensor, usual: Tensor) -> Tensor:
    """Each count's share of its group, drawn towards the `usual` share. All are vectors.

    The pull is the one under which the counts are most likely (a Dirichlet-multinomial), so it is
    strong when the groups are alike, and weak when, say, only some classes have wrong labels.
    """
    telling = counts > 0.05
    some, pseudo = counts[telling], STRENGTHS[:, None] * usual[telling]
    totals = torch.bincount(groups[telling], some)
    likelihoods = ((some + pseudo).lgamma() - pseudo.lgamma()).sum(1)
    likelihoods += (STRENGTHS[:, None].lgamma() - (STRENGTHS[:, None] + totals).lgamma()).sum(1)
    strength = STRENGTHS[likelihoods.argmax()]
    return (counts + strength * usual) / (torch.bincount(groups, counts)[groups] + strength)


def _sharpness(scores: Tensor, linear: Tensor, classes: Tensor, labels: Tensor) -> float:
    """How much surer the prior may be than the labels show, given the gap between the classes.

    People mislabel the rows near a boundary most, and the likelihood takes that for overlapping
    classes. Only the features can say that the classes do not overlap: if the linear margins are
    normal with mean μ and deviation σ, the true log-odds average 2μ²/σ², the separation.
    """
    best, places = scores.topk(2, dim=0)
    rivals, support = classes.gather(0, places), linear.gather(0, places)
    # A rare class has larger scores than a common one, so each is measured in its own.
    typical, length = support[0].mean().abs() + TINY, int(rivals.max()) + 1
    levels = (rivals[0].bincount(support[0], length) + typical) / (
        rivals[0].bincount(None, length) + 1
    )
    first, second = support / levels.clamp(min=typical / 10)[rivals]
    separation = 2 * (first - second).mean().square() / ((first - second).var(correction=0) + TINY)
    vouched = (2 * (separation - NO_GAP)).clamp(max=WIDEST_MARGIN)
    # A classifier's own features have a gap even around its errors. People also slip on easy rows.
    margins, disagrees = best[0] - best[1], (rivals[0] != labels).float()
    easy = disagrees[margins >= margins.median()].mean() / (disagrees.mean() + TINY)
    vouched *= (easy / EASY_ERRORS).clamp(max=1)
    return max(1.0, float(vouched / margins.mean().clamp(min=1)))


def _most_likely(evidence: Tensor, base: Tensor, emission: Tensor, weights: Tensor) -> Tensor:
    """Newton steps on the weights, with the outer products of the rows' gradients as Hessian."""

    def evaluate(weights: Tensor) -> tuple[Tensor, Tensor]:
        prior = (torch.tensordot(weights, evidence, 1) + base).softmax(0)
        likelihood = (prior * emission).sum(0).clamp(min=TINY).log().sum()
        return prior, likelihood - RIDGE / 2 * weights.square().sum()

    prior, likelihood = evaluate(weights)
    for _ in range(NEWTON_STEPS):
        gradients = (evidence * (_normalised(prior * emission) - prior)).sum(1).double()
        slope = gradients.sum(1) - RIDGE * weights
        hessian = gradients @ gradients.T + RIDGE * torch.eye(len(weights))
        step = _bounded_step(hessian, slope, weights)
        for halvings in range(6):
            prior, new = evaluate(trial := weights + step / 2**halvings)
            if new > likelihood:
                break
        else:
            break
        weights, gain, likelihood = trial, new - likelihood, new
        if gain < 0.1:
            break
    return weights


def _bounded_step(hessian: Tensor, slope: Tensor, weights: Tensor) -> Tensor:
    """The Newton step, with each weight that it would make negative held at zero instead.

    A negative weight could only cancel true evidence, to uncover a trace of the row's own label.
    """
    step, free = -weights.double(), torch.ones(len(weights), dtype=torch.bool)
    while free.any():
        rest = slope[free] - hessian[free][:, ~free] @ step[~free]
        step[free] = torch.linalg.solve(hessian[free][:, free], rest)
        lowest, place = (weights + step).min(0)
        if not lowest < 0:
            break
        step[place], free[place] = -weights[place], False
    return step.float()


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(0).clamp(min=TINY)
