"""What the tuner reads off the autograd graph: the loss's weights, the features and the inputs."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch.nodes import Node, kind_of, output_shapes, setting
from ndsgd_kernels.clipping._torch.step_internals import saved_tensor

_MOST_NODES = 256  # a loss of a few terms is found well within this many

_CLASS_WEIGHTED = {"NllLoss", "NllLoss2D"}
# The gradient of these does not depend on the values that they were given.
_LINEAR = _CLASS_WEIGHTED | {"Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "MaskedFill", "ToCopy"}
_LINEAR |= {"Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_PRODUCTS = {"Mul", "Div", "Dot"}  # linear if one operand is a constant
_BINARY = {"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
_CASTS = {"T", "Transpose", "ToCopy", "Expand", "View", "Repeat"}
_DROPOUTS = {"Mul", "NativeDropout"}  # on the CPU, dropout is a product with a mask
# The name under which a layer saves its input, and the edge that leads to its weight.
_LAYERS = {"Addmm": ("mat1", 2), "Mm": ("self", 1), "Convolution": ("input", 1)}
_MEAN = 1  # as a loss's node saves its reduction

Path = tuple[tuple[Node, int], ...]  # from the loss down: each node, and the edge taken from it
# From a node, one of its outputs and values of that shape to [B], if the samples own that output.
SumBySample = Callable[[Node, int, Tensor], Tensor | None]


def loss_weights(loss: Tensor, grad: Tensor, sum_by_sample: SumBySample) -> Tensor | None:
    """[B]: the factor on each sample's own loss, or None if the loss weights no sample.

    From the loss down to the first nonlinear op, the gradient is made of weights alone. For
    `cross_entropy(logits, y, weight=w)` it reaches log_softmax's [B, K] with −w[y] / Σ w[y] in each
    row, and for `(losses * w).mean()` it is w / B. A term that no sample owns is left out.
    """
    total = None
    for path, node, is_weighted in islice(_linear_paths(loss.grad_fn), _MOST_NODES):
        if not is_weighted:
            continue
        weights = grad
        for each, index in path:
            result = each(weights)
            weights = result[index] if isinstance(result, tuple) else result
            weights = weights.sum_to_size(_input_shape(each, index))
        if kind_of(node.name()) in _BINARY and (target := saved_tensor(node, "target")) is not None:
            weights, path = weights * _binary_weights(node, target), ((node, 0),)
        last, index = path[-1]
        source, output = last.next_functions[index]
        if (rows := sum_by_sample(source, output, weights.float().abs())) is not None:
            total = rows if total is None else total + rows
    return total


def _linear_paths(root: Node) -> Iterator[tuple[Path, Node, bool]]:
    """Each way down to a nonlinear node, and whether weights lie on it."""
    stack: list[tuple[Path, Node, bool]] = [((), root, False)]
    while stack:
        path, node, is_weighted = stack.pop()
        name = kind_of(node.name())
        edges = [(index, to) for index, (to, _) in enumerate(node.next_functions) if to is not None]
        scales = name in _PRODUCTS and len(edges) == 1 and (edges[0][0] == 0 or name != "Div")
        if scales:
            # With a batch of one, a weight differs from the factor on a loss by its axis.
            is_weighted |= bool(_input_shape(node, edges[0][0]))
        elif name in _CLASS_WEIGHTED or name in _BINARY:
            is_weighted |= saved_tensor(node, "weight") is not None
            is_weighted |= saved_tensor(node, "pos_weight") is not None
        if name in _LINEAR or scales:
            stack += [((*path, (node, index)), to, is_weighted) for index, to in edges]
        else:
            yield path, node, is_weighted


def _input_shape(node: Node, index: int) -> tuple[int, ...]:
    source, output = node.next_functions[index]
    return output_shapes(source)[output]


def _binary_weights(node: Node, target: Tensor) -> Tensor:
    weights = torch.full_like(
        target,
        1 / target.numel() if setting(node, "reduction") == _MEAN else 1,
        dtype=torch.float32,
    )
    if (positive := saved_tensor(node, "pos_weight")) is not None:
        weights = weights * (1 + (positive - 1) * target)
    own = saved_tensor(node, "weight")
    return weights if own is None else weights * own


def last_layer_input(loss: Tensor) -> Tensor | None:
    """[rows, D]: the input of the trained linear layer or convolution that is nearest the loss."""
    queue: list[Node] = [loss.grad_fn]
    seen = {None}
    for node in islice(queue, 16 * _MOST_NODES):
        edges = [to for to, _ in node.next_functions]
        if (layer := _LAYERS.get(kind_of(node.name()))) and _is_parameter(edges[layer[1]]):
            features = _before_dropout(edges[layer[1] - 1])
            features = _strided(saved_tensor(node, layer[0]) if features is None else features)
            if features is None or features.ndim == 2:
                return features
            return features.flatten(2).mean(2)
        queue += [to for to in dict.fromkeys(edges) if to not in seen]
        seen.update(edges)
    return None


def _before_dropout(node: Node) -> Tensor | None:
    """Dropout's own dimension would hide that of the features. An activation may have kept them."""
    if node is None or kind_of(node.name()) not in _DROPOUTS:
        return None
    source, *others = (to for to, _ in node.next_functions)
    if source is None or any(others):
        return None
    kept = saved_tensor(source, "self" if kind_of(source.name()) in ("Gelu", "Silu") else "result")
    return kept if kept is not None and kept.ndim == 2 else None


def first_layer_input(loss: Tensor) -> Tensor | None:
    """[B, ...]: the input or the token ids of the first trained layer, on one way down to it."""
    node: Node = loss.grad_fn
    first = None
    while node is not None:
        if (name := kind_of(node.name())) in _LAYERS or name == "Embedding":
            first = node
        edges = (to for to, _ in node.next_functions if to is not None and not _is_parameter(to))
        node = next(edges, None)
    if first is None:
        return None
    return _strided(saved_tensor(first, _LAYERS.get(kind_of(first.name()), ["indices"])[0]))


def _strided(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.layout != torch.strided or tensor.is_nested:
        return None
    return tensor if tensor.ndim and tensor.numel() else None


def _is_parameter(node: Node) -> bool:
    while node is not None and kind_of(node.name()) in _CASTS:
        node = node.next_functions[0][0]
    return hasattr(node, "variable")
