"""Two signs of memorising that the norms do not hold: the features' LID, and repeated inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.ops.lid import lid

ROWS, NEIGHBOURS = 128, 20  # of each LID estimate, as in D2L
# One step in this many is watched. So the inputs of as many steps in a row are remembered: even
# without shuffling, one of those batches is then seen in each epoch.
PERIOD = 4
_TOKENS, _ELEMENTS = 24, 2048  # how much of a row its fingerprint covers
_FEATURES = 256  # a sample of this many features has about the LID of all


class Witness:
    def __init__(self) -> None:
        self._features: Tensor | None = None  # [ROWS, D], the newest first
        self._new_rows = 0
        self._latest: Tensor | None = None  # [B]: the fingerprints of the last batch
        # Those of the first steps, or 0. Later steps write to a spare row, which needs no branch.
        self._remembered = torch.zeros(PERIOD + 1, ROWS, dtype=torch.int32, device="cpu")

    @property
    def has_features(self) -> bool:
        return self._features is not None

    def state_dict(self) -> dict[str, Any]:
        tensors = {"features": self._features, "latest": self._latest}
        tensors["remembered"] = self._remembered
        return {key: _copy(each) for key, each in tensors.items()} | {"new_rows": self._new_rows}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._features, self._latest = _copy(saved["features"]), _copy(saved["latest"])
        self._remembered, self._new_rows = saved["remembered"].clone(), saved["new_rows"]

    def see(self, inputs: Tensor | None, features: Tensor | None) -> None:
        """Take in a batch's inputs [B, ...], and its last layer's input [rows, D]."""
        self._latest = None if inputs is None else _fingerprints(inputs[:ROWS])
        if features is None:
            return
        rows = features[:: len(features) // ROWS or 1, :: features.shape[1] // _FEATURES or 1]
        rows = rows[:ROWS]
        if self._features is None or self._features.shape[1] != rows.shape[1]:
            self._features = rows.new_zeros((ROWS, rows.shape[1]), dtype=torch.float32)
        # Small batches fill the estimate in turns.
        kept = self._features = self._features.to(rows.device)
        kept.copy_(rows if len(rows) == ROWS else torch.cat([rows, kept[: ROWS - len(rows)]]))
        self._new_rows = min(ROWS, self._new_rows + len(rows))

    def report(self, earlier_reports: Tensor) -> Tensor:
        """[3], of what was seen since the last report; all 0 if that is nothing.

        They are share · LID; the share of the estimate's rows that is new; and the chance that a
        sample is one particular sample of the first steps, which is 1 / N for N fixed inputs.
        """
        report = earlier_reports.new_zeros(3)
        share, latest = self._new_rows / ROWS, self._latest
        self._new_rows, self._latest = 0, None
        if share and self._features is not None:
            estimate = lid(self._features, NEIGHBOURS).nanmean()
            is_valid = estimate.isfinite() & self._features[-1].any()
            report[:2] = torch.stack([estimate.where(is_valid, 0), is_valid]) * share
        if latest is not None:
            remembered = self._remembered = self._remembered.to(latest.device)
            known = remembered[:PERIOD].view(-1, 1)
            hits = (known == latest.where(latest != 0, -1)).count_nonzero()
            report[2] = hits / (known.count_nonzero().clamp(min=1) * len(latest))
            row = earlier_reports.clamp(max=PERIOD).to(latest.device, torch.int64)[None]
            remembered[:, : len(latest)].index_copy_(0, row, latest[None])
        return report


def _fingerprints(inputs: Tensor) -> Tensor:
    """int32 [B]. Integer sums are exact, so a row's does not depend on its batch."""
    rows = inputs.reshape(len(inputs), -1)
    if rows.is_floating_point():
        # A float's low bits are often zero, and a product would keep them so.
        words = rows[:, :: (rows.shape[1] // _ELEMENTS) | 1].float().view(torch.int32) >> 13
    else:
        words = rows[:, :_TOKENS].int()  # padding changes the rest
    odd = torch.arange(1, 2 * words.shape[1], 2, dtype=torch.int32, device=words.device)
    prints = (words * (odd * odd * odd)).sum(1, dtype=torch.int32)
    # Rows that a batch holds twice, such as positions, do not tell its samples apart.
    return prints * ((prints == prints[:, None]).sum(1) == 1)


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to("cpu", copy=True)
