"""`grouped_mm`, with which a mixture of experts multiplies each run of rows by its own matrix."""

import torch
from torch import Tensor

from ndsgd_kernels.clipping.ownership.layout import NOBODY, gather_rows
from ndsgd_kernels.clipping.rules.site import Grads, Site
from ndsgd_kernels.clipping.sample_grads import Stacked

KINDS = ("GroupedMm",)


def accepts(site: Site) -> bool:
    return site.inputs == [1] and len(site.shape) == 2 and len(site.vertex.input_shape(1)) == 3


def sample_grads(site: Site, grad: Tensor) -> Grads:
    ends = site.vertex.saved("offs")
    experts = torch.bucketize(torch.arange(len(grad), device=grad.device), ends, right=True)
    samples = site.layout.row_owners(len(grad), site.width, grad.device)
    unused = (samples == NOBODY) | (experts == len(ends))
    owners = (samples * len(ends) + experts).masked_fill(unused, NOBODY)
    rows, columns = (
        gather_rows(each, owners, site.batch * len(ends)).unflatten(0, (site.batch, -1))
        for each in (site.vertex.saved("self"), grad)
    )
    return {1: Stacked(rows, columns)}
