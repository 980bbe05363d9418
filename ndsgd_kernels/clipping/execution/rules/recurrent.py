"""A recurrent layer's weight on its hidden state: one product over all time steps."""

from torch import Tensor

from ndsgd_kernels.clipping.analysis.use import ParameterUse
from ndsgd_kernels.clipping.execution.rules import broadcast
from ndsgd_kernels.clipping.execution.rules.matmul import product
from ndsgd_kernels.clipping.execution.sample_grads import Grads

KINDS = ("HiddenGatesBackward",)
SKIPS_ITS_OWN_GRADIENT = True


def accepts(use: ParameterUse) -> bool:
    return 0 not in use.inputs


def sample_grads(use: ParameterUse, grad: Tensor) -> Grads:
    grads: Grads = {2: broadcast.summed(use, grad, 2)} if 2 in use.inputs else {}
    return grads | ({1: product(use, grad, *use.saved("tensors"))} if 1 in use.inputs else {})
