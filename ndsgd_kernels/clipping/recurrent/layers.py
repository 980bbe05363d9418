"""Torch's recurrent layers, built from the scans. The analysis knows these Functions by name."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ndsgd_kernels.clipping._torch.dispatch import as_plain_tensors
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.recording.inputs import counts_above, packed_sequences
from ndsgd_kernels.clipping.recurrent import cells
from ndsgd_kernels.clipping.recurrent.cells import Steps
from ndsgd_kernels.common.precision import accumulator

CELLS: dict[str, tuple[Any, Any]] = {
    "lstm": (cells.lstm, cells.lstm_backward),
    "gru": (cells.gru, cells.gru_backward),
    "rnn_tanh": (partial(cells.plain, False), cells.plain_backward),
    "rnn_relu": (partial(cells.plain, True), cells.plain_backward),
}


class HiddenGates(torch.autograd.Function):
    """Stands for `F.linear(hidden_before, weight, bias)`, which the scan has already computed.

    It takes the input's gates only to show the analysis that it has the same rows.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Any, before: Tensor) -> Tensor:
        ctx.save_for_backward(before)
        return inputs.new_zeros(()).expand(inputs.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, weight, bias, _ = ctx.needs_input_grad
        (before,) = ctx.saved_tensors
        return None, grad.T @ before if weight else None, grad.sum(0) if bias else None, None


class TimeScan(torch.autograd.Function):
    """Gives the states that a scan has computed their place in the graph."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, hidden: Tensor, *others: Any) -> tuple[Tensor, ...]:
        *_, (ctx.cell, steps, states, saved) = others
        ctx.sizes, ctx.is_reversed = steps.sizes, steps.is_reversed
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(states)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ClippingError(
                "an attached recurrent layer has no second derivative. Run its forward under "
                "torch.backends.cudnn.flags(enabled=False), as a GPU would need anyway"
            )
        weight, *saved = ctx.saved_tensors
        shape = sum(ctx.sizes), weight.size(1)
        owned = [
            weight.new_zeros(shape) if g is None else weight.new_empty(shape).copy_(g)
            for g in grads
        ]
        steps = Steps(ctx.sizes, ctx.is_reversed)
        with _without_autocast(weight):
            inputs, hidden, initial = CELLS[ctx.cell][1](steps, owned, weight, saved)
        return inputs, hidden, *initial, None


class Unpack(torch.autograd.Function):
    """`pad_packed_sequence` as one node, in which a sequence's padding is that sequence's."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, sizes: Tensor, value: float, length: int) -> Tensor:
        ctx.sizes = tuple(sizes.tolist())
        padded = data.new_full((length, ctx.sizes[0], *data.shape[1:]), value)
        padded.flatten(0, 1).index_copy_(0, _padded_rows(sizes, data), data)
        return padded

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows = _padded_rows(torch.tensor(ctx.sizes), grad)
        return grad.flatten(0, 1).index_select(0, rows), None, None, None


def _padded_rows(sizes: Tensor, like: Tensor) -> Tensor:
    return (torch.repeat_interleave(sizes) * sizes[0] + packed_sequences(sizes)).to(like.device)


def layers(
    cell: str,
    rows: Tensor,
    sizes: tuple[int, ...],
    initial: Sequence[Tensor],
    weights: Sequence[Sequence[Tensor | None]],
    directions: int,
    dropout: float,
) -> tuple[Tensor, ...]:
    """The last layer's rows, then each state's final [layers · directions, B, H].

    `weights` has w_ih, w_hh, b_ih and b_hh for each layer and direction.
    """
    finals = []
    for first in range(0, len(weights), directions):
        rows = F.dropout(rows, dropout) if first and dropout else rows
        outputs = []
        for place in range(first, first + directions):
            steps = Steps(sizes, place > first)
            states = _scan(cell, steps, rows, [each[place] for each in initial], weights[place])
            outputs.append(states[0])
            finals.append([_final(each, steps) for each in states])
        rows = torch.cat(outputs, 1) if directions > 1 else outputs[0]
    return rows, *map(torch.stack, zip(*finals, strict=True))


def _scan(
    cell: str, steps: Steps, rows: Tensor, initial: list[Tensor], weights: Sequence[Any]
) -> list[Tensor]:
    w_ih, w_hh, b_ih, b_hh = weights
    inputs = F.linear(rows, w_ih, b_ih)
    dtype, wide = inputs.dtype, accumulator(inputs.dtype)  # errors add up over time
    inputs, w_hh, *initial = (each.to(wide) for each in (inputs, w_hh, *initial))
    b_hh = None if b_hh is None else b_hh.to(wide)
    with torch.no_grad(), _without_autocast(inputs), as_plain_tensors():  # and off the tape
        states, before, saved = CELLS[cell][0](steps, inputs, initial, w_hh, b_hh)
    hidden = HiddenGates.apply(inputs, w_hh, b_hh, before)
    # In a tuple, so that autograd makes no edge to the weight.
    states = TimeScan.apply(inputs, hidden, *initial, (cell, steps, states, [w_hh.data, *saved]))
    return [each.to(dtype) for each in states]


def _without_autocast(like: Tensor) -> Any:
    return torch.no_grad() if like.is_meta else torch.autocast(like.device.type, enabled=False)


def _final(states: Tensor, steps: Steps) -> Tensor:
    batch = steps.sizes[0]
    if steps.is_reversed:
        return states[:batch]
    if steps.sizes[-1] == batch:
        return states[-batch:]
    sizes = torch.tensor(steps.sizes)
    last_rows = (sizes.cumsum(0) - sizes)[counts_above(sizes) - 1] + torch.arange(batch)
    return states.index_select(0, last_rows.to(states.device))
