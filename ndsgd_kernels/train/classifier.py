"""A trained model with what it takes to use it: its classes, and how files become inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ndsgd_kernels as nk
from ndsgd_kernels.train import InputError, run_folder
from ndsgd_kernels.train.batches import EVALUATION_BATCH
from ndsgd_kernels.train.data.arrays import to_inputs
from ndsgd_kernels.train.data.images import read_images
from ndsgd_kernels.train.data.text import encode_texts, read_text
from ndsgd_kernels.train.models import build_model


@dataclass(frozen=True)
class Classifier:
    model: nn.Sequential
    name: str
    shape: list[int]
    classes: list[str]
    encoding: dict[str, Any]

    @staticmethod
    def load(folder: Path | str) -> "Classifier":
        """The model of the run in `folder`, on the CPU and in eval mode."""
        stored = run_folder.read(Path(folder) / "model.pt")
        weights = stored.pop("weights")
        model = build_model(stored["name"], stored["shape"], len(stored["classes"]))
        model.load_state_dict(weights)
        return Classifier(model.eval(), **stored)

    def save(self, folder: Path) -> None:
        described = {name: value for name, value in vars(self).items() if name != "model"}
        run_folder.write(folder / "model.pt", {"weights": self.model.state_dict(), **described})

    def predict(self, samples: np.ndarray | Sequence[Path | str]) -> list[str]:
        """Each sample's class: for an array like `x_train`, or for files if it trained on files."""
        if not self.encoding:
            x = to_inputs(np.asarray(samples), "samples")
        elif self.encoding["kind"] == "images":
            x = read_images([Path(file) for file in samples], self.encoding)
        else:
            x = encode_texts([read_text(Path(file)) for file in samples], self.encoding)
        if list(x.shape[1:]) != self.shape:
            raise InputError(
                f"samples have shape {list(x.shape[1:])}; the model takes {self.shape}"
            )
        return [self.classes[number] for number in self.numbers(x).tolist()]

    def numbers(self, x: Tensor) -> Tensor:
        """The class numbers of inputs laid out as the model takes them."""
        device = next(self.model.parameters()).device
        with nk.evaluating(self.model):
            batches = (part.to(device).float() for part in x.split(EVALUATION_BATCH))
            return torch.cat([self.model(batch).argmax(1) for batch in batches])
