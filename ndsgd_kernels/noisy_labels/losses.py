"""The papers' baselines. Here p is the softmax of the logits, and y the one-hot label."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ndsgd_kernels.noisy_labels.corruption import check_noise_matrix


class ForwardCorrection(nn.Module):
    """−log (pP)[y]: the likelihood of the label after noise matrix P (Patrini et al. 2017).

    It is made from a matrix [K, K], takes logits [B, K] and labels [B], and returns the mean loss.
    """

    log_matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("log_matrix", check_noise_matrix(matrix).log().T.float())

    def forward(self, logits: Tensor, y: Tensor) -> Tensor:
        return -(logits.log_softmax(1) + self.log_matrix[y]).logsumexp(1).mean()


class BackwardCorrection(nn.Module):
    """−Σ (yP⁻¹)·log p, whose mean over noise matrix P is the clean loss (Patrini et al. 2017).

    It is made from a matrix [K, K], takes logits [B, K] and labels [B], and returns the mean loss.
    """

    inverse: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        matrix = check_noise_matrix(matrix).double()
        if torch.linalg.cond(matrix) > 1e6:
            raise ValueError("backward correction needs a noise matrix that can be inverted")
        self.register_buffer("inverse", matrix.inverse().float())

    def forward(self, logits: Tensor, y: Tensor) -> Tensor:
        return -(self.inverse[y] * logits.log_softmax(1)).sum(1).mean()


def boot_hard(logits: Tensor, y: Tensor, beta: float = 0.8) -> Tensor:
    """Cross-entropy with β·y + (1−β)·onehot(argmax p) (Reed et al. 2015).

    It takes logits [B, K] and labels [B], and returns the mean loss.
    """
    own = F.cross_entropy(logits, logits.argmax(1))
    return beta * F.cross_entropy(logits, y) + (1 - beta) * own


def boot_soft(logits: Tensor, y: Tensor, beta: float = 0.95) -> Tensor:
    """Cross-entropy with β·y + (1−β)·p (Reed et al. 2015).

    It takes logits [B, K] and labels [B], and returns the mean loss. The gradient flows through
    the target too: held fixed, p would only scale cross-entropy's.
    """
    entropy = F.cross_entropy(logits, logits.softmax(1))
    return beta * F.cross_entropy(logits, y) + (1 - beta) * entropy


def symmetric_cross_entropy(
    logits: Tensor, y: Tensor, alpha: float = 0.1, beta: float = 1.0, log_zero: float = -4.0
) -> Tensor:
    """α·CE + β·reverse CE, which is −Σ p·log y with log 0 = `log_zero` (Wang et al. 2019).

    It takes logits [B, K] and labels [B], and returns the mean loss.
    """
    reverse = -log_zero * (1 + F.nll_loss(logits.softmax(1), y))
    return alpha * F.cross_entropy(logits, y) + beta * reverse
