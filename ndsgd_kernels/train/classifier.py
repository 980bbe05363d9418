"""A trained model with what it takes to use it: its classes, and how samples become inputs."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ndsgd_kernels.train import InputError, run_folder
from ndsgd_kernels.train.batches import outputs
from ndsgd_kernels.train.data.samples import Notes, Samples
from ndsgd_kernels.train.encoding import Encoding, encode, parts_of
from ndsgd_kernels.train.encoding.hub import find_checkpoint
from ndsgd_kernels.train.encoding.pretrained import load_encoder
from ndsgd_kernels.train.models import build_fine_tuned, build_model
from ndsgd_kernels.train.new_samples import read_new


@dataclass(frozen=True)
class Classifier:
    """`model` maps inputs [B, *shape] to logits [B, K], one for each of `classes`."""

    model: nn.Sequential
    name: str
    shape: list[int]
    classes: list[str]
    encoding: Encoding

    @staticmethod
    def load(folder: Path | str, encoder: Path | str | None = None) -> "Classifier":
        """The model of the run in `folder`, on the CPU and in eval mode.

        `encoder` is a folder with a copy of the run's pretrained encoder, if it has moved.
        """
        if not (Path(folder) / "model.pt").exists():
            raise InputError(f"{folder} holds no finished run: it has no model.pt")
        stored = run_folder.read(Path(folder) / "model.pt")
        weights, encoding, classes = (
            stored.pop("weights"),
            stored["encoding"],
            len(stored["classes"]),
        )
        if encoder is not None:
            copy = find_checkpoint(str(encoder))
            users = [part for part in parts_of(encoding) if part.get("checksum") == copy.checksum]
            if not users:
                raise InputError(f"{encoder} is not the encoder that the model was trained on")
            for part in users:
                part["encoder"] = copy.name
        if encoding.get("fine_tuned"):
            model = build_fine_tuned(load_encoder(encoding), weights["1.weight"].shape[1], classes)
        else:
            model = build_model(stored["name"], stored["shape"], classes)
        model.load_state_dict(weights)
        return Classifier(model.eval(), **stored)

    def save(self, folder: Path) -> None:
        described = {name: value for name, value in vars(self).items() if name != "model"}
        run_folder.write(folder / "model.pt", {"weights": self.model.state_dict(), **described})

    def predict(self, samples: Any = None, *, texts: Any = None) -> list[str]:
        """Each sample's class. The arguments are those of `probabilities`."""
        return [self.classes[n] for n in self.probabilities(samples, texts=texts).argmax(1)]

    def probabilities(self, samples: Any = None, *, texts: Any = None) -> np.ndarray:
        """[N, K], in the order of `classes`.

        `samples` is like the training data: a file, a folder or a list of them, a table's file
        or a DataFrame, or an array. `texts` is a string or a list of them, in place of files.
        """
        notes = Notes()
        read = read_new(samples, texts, self.encoding, notes)
        # Leaving a sample out would put the answers out of step with the questions.
        if notes.unread:
            raise notes.error("some samples cannot be read")
        for line in notes.lines():
            warnings.warn(line, stacklevel=2)
        return self.probabilities_of(read)

    def probabilities_of(self, samples: Samples) -> np.ndarray:
        x = encode(samples.columns, self.encoding)
        if list(x.shape[1:]) != self.shape and not self.encoding.get("fine_tuned"):
            raise InputError(
                f"samples have shape {list(x.shape[1:])}; the model takes {self.shape}"
            )
        return self.logits(x).softmax(1).numpy()

    def logits(self, x: Tensor) -> Tensor:
        """[N, K] for inputs laid out as the model takes them."""
        return outputs(self.model, x)
