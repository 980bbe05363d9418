from torch import Tensor


def weighted_weight_grad(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    scaled = weights[:, None, None] * a.double()
    return (scaled.flatten(0, 1).T @ g.double().flatten(0, 1)).to(a.dtype)
