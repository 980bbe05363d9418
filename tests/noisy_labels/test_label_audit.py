import pytest
import torch
import torch.nn.functional as F

import ndsgd_kernels as nk
from tests.noisy_labels.blobs import CLASSES, Blobs


def test_wrong_labels_come_first_although_the_model_memorises_them():
    problem = Blobs(rate=0.2)
    audit = nk.LabelAudit(problem.labels, CLASSES)

    def loss(logits, index):
        audit.record(logits, index)
        return F.cross_entropy(logits, problem.labels[index])

    for _ in range(30):
        problem.epoch(loss)
        audit.end_epoch()
    index, _, suggested = (column[:200] for column in audit.ranking())
    assert (problem.labels != problem.clean)[index].float().mean() > 0.95
    assert (suggested == problem.clean[index]).float().mean() > 0.9


def test_epochs_weigh_one_over_t_and_unseen_samples_come_last():
    audit = nk.LabelAudit(torch.tensor([1, 0]), 2)
    for logits in ([0.0, 3.0], [0.0, -3.0], [torch.inf, 0.0]):
        audit.record(torch.tensor([logits]), torch.tensor([1]))
        audit.end_epoch()
    index, score, suggested = audit.ranking()
    assert (index.tolist(), suggested.tolist()) == ([1, 0], [1, 1])
    assert score.tolist() == pytest.approx([(3 - 3 / 2) / 1.5, -torch.inf])


def test_tokens_are_ranked_and_padding_is_left_out():
    labels = torch.tensor([[0, 1, -100], [1, -100, -100]])
    audit = nk.LabelAudit(labels, 2)
    audit.record(torch.tensor([[[2.0, 0], [3, 0], [9, 0], [9, 0]]]), torch.tensor([0]))
    audit.record(torch.tensor([[[0.0, 1]]]), torch.tensor([1]))
    audit.end_epoch()
    index, score, suggested = audit.ranking()
    assert index.tolist() == [[0, 1], [1, 0], [0, 0]]
    assert (score.tolist(), suggested.tolist()) == ([3, -1, -2], [0, 1, 0])


def test_nothing_as_large_as_the_evidence_is_allocated():
    audit = nk.LabelAudit(torch.arange(20_000) % 50, 50)
    with torch.profiler.profile(profile_memory=True) as profile:
        for index in torch.arange(20_000).split(2000):
            audit.record(torch.randn(2000, 50), index)
        audit.end_epoch()
        audit.ranking()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 20_000 * 50


def test_an_index_past_the_labels_is_refused():
    with pytest.raises(ValueError, match="outside the 2 labels"):
        nk.LabelAudit(torch.tensor([1, 0]), 2).record(torch.zeros(1, 2), torch.tensor([-1]))
