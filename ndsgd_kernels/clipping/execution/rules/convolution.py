"""Convolutions of one to three axes, transposed ones included."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.clipping.analysis.use import ParameterUse
from ndsgd_kernels.clipping.execution.sample_grads import (
    Dense,
    Grads,
    SampleGrads,
    is_worth_forming,
)
from ndsgd_kernels.ops.conv_sample_grads import conv_sample_grads
from ndsgd_kernels.ops.conv_squared_norms import conv_squared_norms
from ndsgd_kernels.ops.weighted_conv import weighted_conv

KINDS = ("Convolution",)


class Geometry(NamedTuple):
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int


@dataclass(slots=True)
class Patches:
    x: Tensor  # [B, Cin, *S]
    grad: Tensor  # [B, Cout, *S']
    geometry: Geometry

    @property
    def shape(self) -> torch.Size:
        channels = self.x.shape[1] // self.geometry.groups
        return torch.Size([self.grad.shape[1], channels, *self.geometry.kernel_size])

    def dense(self, samples: slice) -> Tensor:
        return conv_sample_grads(self.x[samples], self.grad[samples], *self.geometry)[0]

    def squared_norms(self) -> Tensor:
        return conv_squared_norms(self.x, self.grad, *self.geometry)

    def weighted(self, weights: Tensor) -> Tensor:
        return weighted_conv(self.x, self.grad, weights, *self.geometry)

    def compact(self) -> SampleGrads:
        if not is_worth_forming(len(self.x) * self.shape.numel(), self.x, self.grad):
            return self
        return Dense(*conv_sample_grads(self.x, self.grad, *self.geometry))


def accepts(use: ParameterUse) -> bool:
    op = use.op
    # Otherwise the transpose of a transposed convolution has more positions than its input.
    fits = max(op.setting("output_padding")) < min(op.setting("stride"))
    fits &= use.last == 0
    return 0 not in use.inputs and fits and (use.has_a_row_each or len(use.shape) < 5)


def sample_grads(use: ParameterUse, grad: Tensor) -> Grads:
    grads: Grads = {}
    if 1 in use.inputs:
        grads[1] = _weight(use, grad)
    if 2 in use.inputs:
        grads[2] = Dense(use.sum_rows(grad.sum(list(range(2, grad.ndim)))))
    return grads


def _weight(use: ParameterUse, grad: Tensor) -> Patches:
    op = use.op
    x = use.saved("input")
    if use.setting("transposed"):
        x, grad = grad, x
    kernel = list(op.input_shape(1)[2:])
    stride, padding, dilation = (
        (list(use.setting(name)) * len(kernel))[: len(kernel)]
        for name in ("stride", "padding", "dilation")
    )
    if not use.has_a_row_each:
        # A sample's several frames become one more axis, which the kernel does not span.
        x, grad = (use.by_sample(each).transpose(1, 2) for each in (x, grad))
        kernel, stride, padding, dilation = (
            [1, *kernel],
            [1, *stride],
            [0, *padding],
            [1, *dilation],
        )
    return Patches(x, grad, Geometry(kernel, stride, padding, dilation, use.setting("groups")))
