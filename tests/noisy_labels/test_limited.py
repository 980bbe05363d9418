import pytest
import torch
import torch.nn.functional as F

import ndsgd_kernels as nk
from tests.noisy_labels.blobs import CLASSES, Blobs


def test_a_tenth_of_the_labels_is_shifted():
    problem = Blobs()
    lgd = nk.LimitedGD(problem.model, problem.labels, CLASSES)
    assert lgd.reverse.sum() == 120
    assert torch.equal((lgd.labels - problem.labels) % CLASSES, lgd.reverse.long())


def test_the_highest_lor_comes_before_memorising():
    problem = Blobs()
    lgd = nk.LimitedGD(problem.model, problem.labels, CLASSES)
    accuracies = []
    for _ in range(30):
        problem.epoch(lambda logits, index: F.cross_entropy(logits, lgd.labels[index]))
        lgd.end_epoch(problem.loader)
        accuracies.append(problem.accuracy())
    fits = (problem.model(problem.x).argmax(1) == lgd.labels).float()
    assert lgd.lors[-1] == pytest.approx(
        float(fits[~lgd.reverse].mean() / fits[lgd.reverse].mean()), rel=0.01
    )
    relabelled = lgd.relabel(problem.loader)
    assert problem.accuracy() == accuracies[lgd.best_epoch - 1] > accuracies[-1] + 0.2
    assert (relabelled == problem.clean).float().mean() > 0.85
