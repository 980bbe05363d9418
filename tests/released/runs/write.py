"""Wrote the folders beside it, run from an empty folder with release 0.1.0 installed.

`data/` holds the inputs. Each run is there twice: `NAME` finished, and `NAME-unfinished` stopped
part of the way. `expected.json` holds each finished model's logits for its data.
"""

import contextlib
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from ndsgd_kernels.train.classifier import Classifier
from ndsgd_kernels.train.cli import main
from ndsgd_kernels.train.trainer import Trainer

COMMON = "--epochs 6 --batch-size 16 --optimizer sgd --lr 0.05"
# Each run's options, and the epochs that its unfinished twin got.
RUNS = {
    "vectors-auto": ("--data data/vectors.npz --noise 0.3 --lr 0.15", 5),
    "vectors-d2l": ("--data data/vectors.npz --method d2l --lgd --train-size 60", 3),
    "images-ndsgd": ("--data data/images --method ndsgd", 2),
    "texts-sce": ("--data data/texts --method sce", 2),
}


def write_data():
    random = np.random.default_rng(0)
    words = {"food": "café bread soup किताबघर", "space": "orbit moon comet star"}
    for number, name in enumerate(words):
        for kind in ("images", "texts"):
            Path("data", kind, name).mkdir(parents=True)
        for n in range(5):
            pixels = random.integers(0, 2000, (2, 2)) + 2000 * number
            Image.fromarray(pixels.astype(np.uint16)).save(f"data/images/{name}/{n}.png")
            text = " ".join(random.choice(words[name].split(), 8))
            Path(f"data/texts/{name}/{n}.txt").write_bytes(text.encode())
    y = np.arange(300) % 3
    x = (random.normal(size=(300, 3)) + 3 * np.eye(3)[y]).astype(np.float32)
    np.savez("data/vectors.npz", x_train=x, y_train=y - 1)


def logits(name):
    kind = name.split("-")[0]
    files = sorted(Path("data", kind).glob("*/*"))
    classifier, seen = Classifier.load(name), []
    classifier.model.register_forward_hook(lambda *call: seen.append(call[-1]))
    classifier.predict(files or np.load("data/vectors.npz")["x_train"][:10])
    return torch.cat(seen).double().round(decimals=5).tolist()


def stopping_after(epochs, run_epoch=Trainer.run_epoch):
    def limited(trainer):
        if len(trainer.history) == epochs:
            raise KeyboardInterrupt
        return run_epoch(trainer)

    return patch.object(Trainer, "run_epoch", limited)


if __name__ == "__main__":
    write_data()
    for name, (options, epochs) in RUNS.items():
        main(f"train {COMMON} {options} --out {name}".split())
        with stopping_after(epochs), contextlib.suppress(SystemExit):
            main(f"train {COMMON} {options} --out {name}-unfinished".split())
    Path("expected.json").write_text(json.dumps({name: logits(name) for name in RUNS}) + "\n")
