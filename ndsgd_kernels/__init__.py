"""Fused per-sample clipping and exact neighbour search for training on noisy labels."""

from ndsgd_kernels._version import __version__
from ndsgd_kernels.backends import backend
from ndsgd_kernels.clipping.clipper import Clipper, attach
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.step.sampling import PoissonSampler
from ndsgd_kernels.clipping.step.settings import annealed_sigma
from ndsgd_kernels.dimension.estimators import (
    intrinsic_dimension,
    local_dimension,
    pooled_dimension,
    two_nn,
)
from ndsgd_kernels.dimension.monitor import LIDMonitor
from ndsgd_kernels.dimension.regularizer import lid_regularizer
from ndsgd_kernels.dimension.sharded import sharded_knn, sharded_lid
from ndsgd_kernels.index import Index
from ndsgd_kernels.noisy_labels.auditing.audit import audit
from ndsgd_kernels.noisy_labels.auditing.report import AuditReport
from ndsgd_kernels.noisy_labels.auto import Auto
from ndsgd_kernels.noisy_labels.corruption import check_noise_matrix, corrupt_labels, noise_matrix
from ndsgd_kernels.noisy_labels.critical import critical_sample_ratio
from ndsgd_kernels.noisy_labels.d2l import D2L
from ndsgd_kernels.noisy_labels.evaluation import Indexed, evaluating
from ndsgd_kernels.noisy_labels.label_audit import LabelAudit, Suspects
from ndsgd_kernels.noisy_labels.layer_lid import layer_lid
from ndsgd_kernels.noisy_labels.limited import LimitedGD
from ndsgd_kernels.noisy_labels.losses import (
    BackwardCorrection,
    ForwardCorrection,
    boot_hard,
    boot_soft,
    symmetric_cross_entropy,
)
from ndsgd_kernels.ops.clip_accumulate import clip_accumulate
from ndsgd_kernels.ops.knn import knn
from ndsgd_kernels.ops.lid import lid
from ndsgd_kernels.ops.per_sample_norms import per_sample_norms

__all__ = [
    "D2L",
    "AuditReport",
    "Auto",
    "BackwardCorrection",
    "Clipper",
    "ClippingError",
    "ForwardCorrection",
    "Index",
    "Indexed",
    "LIDMonitor",
    "LabelAudit",
    "LimitedGD",
    "PoissonSampler",
    "Suspects",
    "__version__",
    "annealed_sigma",
    "attach",
    "audit",
    "backend",
    "boot_hard",
    "boot_soft",
    "check_noise_matrix",
    "clip_accumulate",
    "corrupt_labels",
    "critical_sample_ratio",
    "evaluating",
    "intrinsic_dimension",
    "knn",
    "layer_lid",
    "lid",
    "lid_regularizer",
    "local_dimension",
    "noise_matrix",
    "per_sample_norms",
    "pooled_dimension",
    "sharded_knn",
    "sharded_lid",
    "symmetric_cross_entropy",
    "two_nn",
]
