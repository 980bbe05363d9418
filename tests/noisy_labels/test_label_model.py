import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ndsgd_kernels as nk
from ndsgd_kernels.noisy_labels.label_model import fit_label_model


def test_pair_noise_is_undone_where_the_argmax_is_not_enough():
    clean, matrix = torch.arange(5000) % 10, nk.noise_matrix("pair", 10, 0.4)
    logits = (matrix[clean].float() + 0.005).log() + 0.4 * torch.randn(5000, 10)
    fit = fit_label_model(logits, nk.corrupt_labels(clean, matrix), torch.arange(5000) < 1000)
    assert (logits.argmax(1) == clean).float().mean() < 0.8
    assert (fit.posterior.argmax(1) == clean).float().mean() > 0.99
    assert fit.rate == pytest.approx(0.4, abs=0.04)


def test_overlapping_classes_are_not_taken_for_noise():
    logits = 2.5 * torch.randn(5000, 10)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    fit = fit_label_model(logits, labels, torch.arange(5000) < 1000)
    assert (logits.argmax(1) != labels).float().mean() > 0.35
    assert (fit.posterior.argmax(1) != labels).float().mean() < 0.01


def test_a_class_that_the_model_underrates_is_kept():
    clean, matrix = torch.arange(5000) % 5, nk.noise_matrix("symmetric", 5, 0.3)
    logits = matrix[clean].float().log() + 0.3 * torch.randn(5000, 5)
    logits[:, 0] -= 2.2
    fit = fit_label_model(logits, nk.corrupt_labels(clean, matrix), torch.arange(5000) < 1000)
    assert (logits.argmax(1) == 0)[clean == 0].float().mean() < 0.3
    assert (fit.posterior.argmax(1) == 0)[clean == 0].float().mean() > 0.65


@given(st.integers(2, 6), st.integers(5, 60), st.sampled_from([0.0, 1.0, 1e4]))
def test_any_predictions_give_probabilities(classes, samples, scale):
    logits, labels = scale * torch.randn(samples, classes), torch.randint(classes, (samples,))
    fit = fit_label_model(logits, labels, torch.arange(samples) < samples // 5)
    torch.testing.assert_close(fit.posterior.sum(1), torch.ones(samples))
    torch.testing.assert_close(fit.matrix.sum(1), torch.ones(classes))


def test_a_lucky_few_among_the_surest_do_not_hide_pair_noise():
    clean, matrix = torch.arange(5000) % 10, nk.noise_matrix("pair", 10, 0.4)
    logits = (matrix[clean].float() + 0.005).log() + 0.4 * torch.randn(5000, 10)
    labels = nk.corrupt_labels(clean, matrix)
    surest = logits[:1000].softmax(1).amax(1).topk(8).indices
    labels[surest] = logits[surest].argmax(1)
    fit = fit_label_model(logits, labels, torch.arange(5000) < 1000)
    assert fit.rate == pytest.approx(0.4, abs=0.04)
