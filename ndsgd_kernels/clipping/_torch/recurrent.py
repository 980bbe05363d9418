"""Stand-ins for the recurrent ops, which call torch's own outside an attached training forward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ndsgd_kernels.clipping._torch.eager import is_active
from ndsgd_kernels.clipping._torch.stand_ins import Function
from ndsgd_kernels.clipping.recording.inputs import counts_above
from ndsgd_kernels.clipping.recurrent.layers import CELLS, Unpack, layers


def has_fused_cells(x: Tensor) -> bool:
    return x.is_cuda


def _recurrent(cell: str, plain: Function, x: Tensor, *args: Any) -> Any:
    if not is_active():
        return plain(x, *args)
    is_packed = isinstance(args[0], Tensor) and args[0].dtype == torch.int64
    initial, flat, has_biases, depth, dropout, is_training, is_two_way = args[is_packed:][:7]
    each = 4 if has_biases else 2
    is_usual = len(flat) == each * depth * (1 + is_two_way) and x.numel()  # no projections
    if not (is_usual and torch.backends.cudnn.enabled and all(w.requires_grad for w in flat)):
        return _unrolled(cell, is_packed, x, *args)
    weights = [(*flat[i : i + each], None, None)[:4] for i in range(0, len(flat), each)]
    initial = initial if cell == "lstm" else [initial]
    settings = initial, weights, 1 + is_two_way, dropout * is_training
    if is_packed:
        return layers(cell, x, tuple(args[0].tolist()), *settings)
    is_batch_first = args[7]
    steps = x.transpose(0, 1) if is_batch_first else x
    rows, *finals = layers(cell, steps.flatten(0, 1), (steps.size(1),) * len(steps), *settings)
    output = rows.unflatten(0, steps.shape[:2])
    return output.transpose(0, 1) if is_batch_first else output, *finals


def _unrolled(cell: str, is_packed: bool, x: Tensor, *args: Any) -> Any:
    overload = getattr(getattr(torch.ops.aten, cell), "data" if is_packed else "input")
    if cell == "lstm" and not x.requires_grad:
        x = x + x.new_zeros((), requires_grad=True)  # or it is taken for inference, and fused
    output, *states = torch._decomp.decomposition_table[overload](x, *args)
    # Torch 2.11 gives an LSTM's final states an extra axis.
    return output, *(state.flatten(0, -3) for state in states)


def _cell(cell: str, plain: Function, x: Tensor, state: Any, *weights: Any) -> Any:
    """A GPU's fused cell adds the biases itself. In the products they take the usual rule."""
    if not (is_active() and has_fused_cells(x)):
        return plain(x, state, *weights)
    w_ih, w_hh = weights[:2]
    b_ih, b_hh = (*weights[2:], None, None)[:2]
    hidden, last = state if cell == "lstm" else (state, state)
    fused = getattr(torch.ops.aten, f"_thnn_fused_{cell}_cell")
    results = fused(F.linear(x, w_ih, b_ih), F.linear(hidden, w_hh, b_hh), last)
    return results[:2] if cell == "lstm" else results[0]


def _unpack(plain: Function, data: Tensor, sizes: Tensor, *settings: Any) -> Any:
    if not (is_active() and data.requires_grad):
        return plain(data, sizes, *settings)
    is_batch_first, value, length = settings
    padded = Unpack.apply(data, sizes, value, max(length, len(sizes)))
    return padded.transpose(0, 1) if is_batch_first else padded, counts_above(sizes)


def stand_ins() -> list[tuple[object, str, Function]]:
    return [
        *((torch._VF, cell, partial(_recurrent, cell)) for cell in CELLS),
        *((torch._VF, f"{cell}_cell", partial(_cell, cell)) for cell in ("lstm", "gru")),
        (torch._VF, "_pad_packed_sequence", _unpack),
    ]
