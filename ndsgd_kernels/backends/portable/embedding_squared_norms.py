from torch import Tensor

from ndsgd_kernels.backends.portable.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.reference.embedding_squared_norms import touched_rows


def embedding_squared_norms(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    return sample_squared_norms([touched_rows(ids, g.to(accumulator(g.dtype)), padding_idx)])
