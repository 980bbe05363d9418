import pytest
import torch
import torch.nn.functional as F

import ndsgd_kernels as nk

MATRIX = torch.tensor([[0.7, 0.3, 0.0], [0.1, 0.8, 0.1], [0.2, 0.2, 0.6]])

FORMULAS = {
    "forward": (nk.ForwardCorrection(MATRIX), lambda p, y: -y * (p @ MATRIX).log()),
    "backward": (nk.BackwardCorrection(MATRIX), lambda p, y: -(y @ MATRIX.inverse()) * p.log()),
    "boot-hard": (
        nk.boot_hard,
        lambda p, y: -(0.8 * y + 0.2 * F.one_hot(p.argmax(1), 3)) * p.log(),
    ),
    "boot-soft": (nk.boot_soft, lambda p, y: -(0.95 * y + 0.05 * p) * p.log()),
    "sce": (
        nk.symmetric_cross_entropy,
        lambda p, y: -0.1 * y * p.log() - p * y.log().clamp(min=-4),
    ),
}


@pytest.mark.parametrize(("loss", "formula"), FORMULAS.values(), ids=FORMULAS)
def test_value_and_gradient_match_the_formula(loss, formula):
    logits, y = torch.randn(20, 3, requires_grad=True), torch.randint(3, (20,))
    actual, expected = (
        loss(logits, y),
        formula(logits.softmax(1), F.one_hot(y, 3).float()).sum(1).mean(),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, logits) for value in (actual, expected))
    )


@pytest.mark.parametrize("loss", [loss for loss, _ in FORMULAS.values()], ids=FORMULAS)
def test_huge_logits_stay_finite(loss):
    logits = torch.tensor([[1e4, -1e4, 0.0]] * 3, requires_grad=True)
    loss(logits, torch.arange(3)).backward()
    assert logits.grad.isfinite().all()


def test_backward_correction_is_unbiased():
    logits = torch.randn(1, 3)
    losses = torch.stack(
        [nk.BackwardCorrection(MATRIX)(logits, torch.tensor([y])) for y in range(3)]
    )
    torch.testing.assert_close(MATRIX @ losses, -logits.log_softmax(1)[0])


def test_a_singular_matrix_is_refused():
    with pytest.raises(ValueError, match="inverted"):
        nk.BackwardCorrection(nk.noise_matrix("pair", 10, 0.5))
