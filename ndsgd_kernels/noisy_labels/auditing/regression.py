"""Judges regression targets by how far each lies from what the other rows predict for it."""

import torch
from torch import Tensor
from torch.distributions import Cauchy, StudentT

from ndsgd_kernels.noisy_labels.auditing.candidates import CHUNK
from ndsgd_kernels.noisy_labels.auditing.graph import NORMAL_MAD, Graph
from ndsgd_kernels.noisy_labels.auditing.verdicts import Verdict, no_verdict

ROUNDS = 5
# Right targets miss the prediction with tails this heavy, so that a hard row is not flagged.
DEGREES_OF_FREEDOM = 5.0
# The prediction must leave at most this share of the targets' typical deviation.
MOST_UNEXPLAINED = 0.75
# Misses below this share of that deviation are rounding.
LEAST_SCALE = 0.01


def on_quantities(graph: Graph, targets: Tensor) -> Verdict:
    """Judge `targets` [N], with NaN for none, as a mixture of right and unrelated values."""
    known = ~targets.isnan()
    centre = targets.nanmedian()
    deviations = (targets - centre).abs()
    if not (deviations > 0).any():
        return no_verdict(targets, "the targets are all the same")
    unit = deviations[deviations > 0].median() / NORMAL_MAD
    values = ((targets - centre) / unit).nan_to_num(0).clamp(-1e6, 1e6).float()
    # A wrong target is another row's, or a slip of any size.
    if_wrong = Cauchy(0.0, 1.0).log_prob(values)

    # Trust starts low for a target far from the neighbours' median, which a few slips cannot move.
    misses = values - values.where(known, torch.nan)[graph.neighbours].nanmedian(1).values
    misses = misses.nan_to_num(0)
    trust = known / (1 + (misses / (4 * misses[known].abs().median() + LEAST_SCALE)) ** 4)
    rate = torch.tensor(0.05)
    for _ in range(ROUNDS):
        predicted = _predict(graph, values, trust)
        misses = values - predicted
        # The scale is half the neighbours' and half that of all rows.
        typical = (trust * misses.abs()).sum() / trust.sum()
        local = _neighbour_mean(graph, graph.weights[-1], misses.abs(), trust)
        scale = (0.8 * local + 0.25 * typical).clamp(min=LEAST_SCALE)
        if_right = StudentT(DEGREES_OF_FREEDOM, 0.0, scale).log_prob(misses)
        for _ in range(10):
            score = (if_wrong - if_right + rate.logit(1e-4)).sigmoid() * known
            rate = score[known].mean()
        trust = (1 - score) * known
    if typical > MOST_UNEXPLAINED * (trust * values.abs()).sum() / trust.sum():
        return no_verdict(targets, "the features explain too little of the targets")
    return Verdict(score, predicted.double() * unit + centre, float(rate))


def _predict(graph: Graph, values: Tensor, trust: Tensor) -> Tensor:
    """The best blend [N] of a ridge fit and of the neighbours' means, each without the row."""
    linear = _ridge_without_own(graph, values, trust)
    columns = [torch.ones_like(linear), linear]
    for weights in graph.weights:
        columns += [_neighbour_mean(graph, weights, each, trust) for each in (values, linear)]
    design = torch.stack(columns, 1).double()
    weighted = design.T * trust
    gram = weighted @ design + 0.1 * torch.eye(len(columns))
    return (design @ torch.linalg.solve(gram, weighted @ values.double())).float()


def _ridge_without_own(graph: Graph, values: Tensor, trust: Tensor) -> Tensor:
    """The leave-one-out predictions [N] of a ridge regression on the rows, weighted by `trust`."""
    mean, matrix, _ = graph.whitening

    def whitened(points: Tensor) -> Tensor:
        return torch.nn.functional.pad((points - mean) @ matrix, (0, 1), value=1.0)

    width = matrix.shape[1]
    gram, moments = width * torch.eye(width + 1).float(), values.new_zeros(width + 1)
    for points, value, weight in zip(
        *(t.split(CHUNK) for t in (graph.points, values, trust)), strict=True
    ):
        rows = whitened(points)
        gram, moments = gram + rows.T * weight @ rows, moments + (weight * value) @ rows
    inverse = gram.double().inverse().float()
    fits, leverages = [], []
    for points in graph.points.split(CHUNK):
        solved = (rows := whitened(points)) @ inverse
        fits.append(solved @ moments)
        leverages.append((solved * rows).sum(1))
    leverage = (torch.cat(leverages) * trust).clamp(max=0.99)
    return (torch.cat(fits) - leverage * values) / (1 - leverage)


def _neighbour_mean(graph: Graph, weights: Tensor, values: Tensor, trust: Tensor) -> Tensor:
    weights = weights * trust[graph.neighbours]
    return (weights * values[graph.neighbours]).sum(1) / (weights.sum(1) + 1e-30)
