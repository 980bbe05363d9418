"""The scans over time. Rows are in a PackedSequence's order: step by step, longest sequence first.

A scan's forward gives the states after each step, the states before it, and what its backward
needs. The backward gives the gradients of the input's gates and of the hidden state's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_aten = torch.ops.aten


@dataclass(frozen=True)
class Steps:
    sizes: tuple[int, ...]  # the sequences that are still running, at each step
    is_reversed: bool

    def split(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each step's rows of these tensors, in the order in which the scan takes them."""
        parts = list(zip(*(tensor.split(self.sizes) for tensor in tensors), strict=True))
        return reversed(parts) if self.is_reversed else iter(parts)

    def backwards(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return Steps(self.sizes, not self.is_reversed).split(*tensors)

    def join(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts[::-1] if self.is_reversed else parts)


def _resized(state: Tensor, initial: Tensor, rows: int) -> Tensor:
    """Sequences end as a scan goes forward, and begin as it goes in reverse."""
    have = state.size(0)
    if rows == have:
        return state
    return state[:rows] if rows < have else torch.cat([state, initial[have:rows]])


def _hand_back(carried: Tensor | None, into: Tensor, initial: Tensor) -> None:
    """The reverse of `_resized`: add a later step's gradient to a step's, or to the start's."""
    if carried is None:
        return
    have, rows = carried.size(0), into.size(0)
    if have == rows:
        into.add_(carried)
    elif have < rows:
        into[:have].add_(carried)
    else:
        into.add_(carried[:rows])
        initial[rows:have] = carried[rows:]


Scanned = tuple[list[Tensor], Tensor, list[Tensor]]  # states, hidden states before, and saved
Gradients = tuple[Tensor, Tensor, list[Tensor]]  # of both gates, and of the initial states


def lstm(
    steps: Steps, inputs: Tensor, initial: Sequence[Tensor], weight: Tensor, bias: Tensor | None
) -> Scanned:
    gates = inputs.clone() if bias is None else inputs + bias
    size = weight.size(1)
    hidden, cells, squashed = (inputs.new_empty(len(inputs), size) for _ in range(3))
    h, c, matrix = initial[0][:0], initial[1][:0], weight.T
    hidden_before, cells_before = [], []
    views = gates, gates[:, : 2 * size], *gates.chunk(4, 1), hidden, cells, squashed
    for step, first_two, i, f, g, o, h_out, c_out, tanh_c in steps.split(*views):
        rows = step.size(0)
        hidden_before.append(h := _resized(h, initial[0], rows))
        cells_before.append(c := _resized(c, initial[1], rows))
        step.addmm_(h, matrix)
        first_two.sigmoid_()
        c = torch.mul(f, c, out=c_out).addcmul_(i, g.tanh_())
        h = torch.mul(o.sigmoid_(), torch.tanh(c, out=tanh_c), out=h_out)
    return [hidden, cells], steps.join(hidden_before), [gates, steps.join(cells_before), squashed]


def lstm_backward(
    steps: Steps, grads: list[Tensor], weight: Tensor, saved: Sequence[Tensor]
) -> Gradients:
    gates, cells_before, squashed = saved
    (i, f, g, o), size = gates.chunk(4, 1), weight.size(1)
    # All that does not depend on the later steps is done for every step at once.
    slopes = torch.empty_like(gates)
    to_i, to_f, to_g, to_o = slopes.chunk(4, 1)
    _aten.sigmoid_backward(g, i, grad_input=to_i)
    _aten.sigmoid_backward(cells_before, f, grad_input=to_f)
    _aten.tanh_backward(i, g, grad_input=to_g)
    _aten.sigmoid_backward(squashed, o, grad_input=to_o)
    initial = [weight.new_zeros(steps.sizes[0], size) for _ in range(2)]
    by_cell = slopes.view(-1, 4, size)[:, :3]
    views = slopes, by_cell, to_o, f, _aten.tanh_backward(o, squashed), *grads, grads[1][:, None]
    from_h = from_c = None
    for step, first_three, last, forget, to_c, dh, dc, dc_by_gate in steps.backwards(*views):
        _hand_back(from_h, dh, initial[0])
        _hand_back(from_c, dc, initial[1])
        dc.addcmul_(dh, to_c)
        first_three.mul_(dc_by_gate)
        last.mul_(dh)
        from_h, from_c = step @ weight, dc.mul_(forget)
    for carried, start in zip((from_h, from_c), initial, strict=True):
        _hand_back(carried, start[:0], start)
    return slopes, slopes, initial


def gru(
    steps: Steps, inputs: Tensor, initial: Sequence[Tensor], weight: Tensor, bias: Tensor | None
) -> Scanned:
    size = weight.size(1)
    gates = torch.zeros_like(inputs) if bias is None else bias.expand_as(inputs).clone()
    gates[:, : 2 * size] += inputs[:, : 2 * size]
    hidden, fresh = (inputs.new_empty(len(inputs), size) for _ in range(2))
    h, matrix, before = initial[0][:0], weight.T, []
    views = gates, gates[:, : 2 * size], *gates.chunk(3, 1), inputs[:, 2 * size :], hidden, fresh
    for step, first_two, r, z, of_hidden, of_input, h_out, n in steps.split(*views):
        before.append(h := _resized(h, initial[0], step.size(0)))
        step.addmm_(h, matrix)
        first_two.sigmoid_()
        h = torch.lerp(torch.addcmul(of_input, r, of_hidden, out=n).tanh_(), h, z, out=h_out)
    hidden_before = steps.join(before)
    return [hidden], hidden_before, [gates, fresh, hidden_before]


def gru_backward(
    steps: Steps, grads: list[Tensor], weight: Tensor, saved: Sequence[Tensor]
) -> Gradients:
    gates, fresh, before = saved
    (r, z, of_hidden), size = gates.chunk(3, 1), weight.size(1)
    to_fresh, slopes = _aten.tanh_backward(1 - z, fresh), torch.empty_like(gates)
    to_r, to_z, to_n = slopes.chunk(3, 1)
    _aten.sigmoid_backward(to_fresh * of_hidden, r, grad_input=to_r)
    _aten.sigmoid_backward(before - fresh, z, grad_input=to_z)
    torch.mul(to_fresh, r, out=to_n)
    initial, carried = weight.new_zeros(steps.sizes[0], size), None
    views = slopes, slopes.view(-1, 3, size), z, grads[0], grads[0][:, None]
    for step, by_gate, update, dh, dh_by_gate in steps.backwards(*views):
        _hand_back(carried, dh, initial)
        by_gate.mul_(dh_by_gate)
        carried = (dh * update).addmm_(step, weight)
    _hand_back(carried, initial[:0], initial)
    return torch.cat([slopes[:, : 2 * size], to_fresh.mul_(grads[0])], 1), slopes, [initial]


def plain(
    is_relu: bool,
    steps: Steps,
    inputs: Tensor,
    initial: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
) -> Scanned:
    hidden = inputs.clone() if bias is None else inputs + bias
    h, matrix, before = initial[0][:0], weight.T, []
    for (step,) in steps.split(hidden):
        before.append(h := _resized(h, initial[0], step.size(0)))
        h = step.addmm_(h, matrix).relu_() if is_relu else step.addmm_(h, matrix).tanh_()
    return [hidden], steps.join(before), [hidden.sign() if is_relu else 1 - hidden.square()]


def plain_backward(
    steps: Steps, grads: list[Tensor], weight: Tensor, saved: Sequence[Tensor]
) -> Gradients:
    initial, carried = weight.new_zeros(steps.sizes[0], len(weight)), None
    for dh, slope in steps.backwards(grads[0], saved[0]):
        _hand_back(carried, dh, initial)
        carried = dh.mul_(slope) @ weight
    _hand_back(carried, initial[:0], initial)
    return grads[0], grads[0], [initial]
