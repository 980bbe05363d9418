"""The command beside its peers: accuracy, the suspects' ranking, embedding, and data handling.

NDSGD_DATA names a folder with MNIST/, cifar10n-worst.npz and cifar10n-worst-dinov2.npz.
"""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

import ndsgd_kernels as nk
from ndsgd_kernels.train.cli import main
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import read_source
from ndsgd_kernels.train.data.arrays import from_arrays
from ndsgd_kernels.train.data.samples import Notes
from ndsgd_kernels.train.data.source import assemble
from ndsgd_kernels.train.dataset import encoded
from ndsgd_kernels.train.encoding.hub import IMAGE_ENCODER
from ndsgd_kernels.train.launch import World
from ndsgd_kernels.train.noise import prepare
from ndsgd_kernels.train.review.findings import judge_network
from ndsgd_kernels.train.trainer import Trainer

EPOCHS = {
    "mlp, vectors": (Config(model="mlp"), (300,), np.float32),
    "mlp, 28x28": (Config(model="mlp"), (28, 28), np.uint8),
    "cnn-small, 32x32x3": (Config(model="cnn-small"), (32, 32, 3), np.uint8),
    "cnn-small, augmented": (Config(model="cnn-small", augment=True), (32, 32, 3), np.uint8),
    "cnn, augmented": (Config(model="cnn", augment=True), (32, 32, 3), np.uint8),
}
NOISY_SETS = {
    "mnist": Config("MNIST", model="mlp", train_size=10_000, noise=0.4),
    "cifar10n": Config("cifar10n-worst.npz", model="cnn-small", train_size=10_000, epochs=15),
}
needs_data = pytest.mark.skipif("NDSGD_DATA" not in os.environ, reason="NDSGD_DATA is not set")


@pytest.mark.parametrize(("config", "shape", "dtype"), EPOCHS.values(), ids=EPOCHS)
def test_data_handling(race, config, shape, dtype):
    x = np.random.default_rng(0).integers(256, size=(2844, *shape)).astype(dtype)
    read = from_arrays(Path("random"), {"x_train": x, "y_train": np.arange(len(x)) % 10})
    data = encoded(assemble(Path("random"), read, config, Notes()), config)
    trainer = Trainer(replace(config, method="ce"), data, None, World.current())

    def batches_alone():
        for _ in trainer.train.training(config.batch_size, seed=0):
            pass

    race(
        "trainer's batches",
        batches_alone,
        {"epoch": trainer.run_epoch},
        budget=1.0,
        note=lambda seconds: f"{seconds['ours'] / seconds['epoch']:.1%} of an epoch",
    )


def out_of_fold_probabilities(config, data):
    """[epochs, N, K] from five cross-entropy runs."""
    train = data.train
    probabilities = torch.zeros(config.epochs, len(train), len(data.classes))
    for fitted, left in StratifiedKFold(5, shuffle=True, random_state=0).split(train.y, train.y):
        fold = replace(
            data, train=train.take(torch.tensor(fitted)), test=train.take(torch.tensor(left))
        )
        trainer = Trainer(replace(config, method="ce"), fold, None, World.current())
        for epoch in range(config.epochs):
            trainer.run_epoch()
            with nk.evaluating(trainer.model):
                for x, _, index in trainer.test:
                    probabilities[epoch, left[index.cpu()]] = trainer.model(x).softmax(1).cpu()
    return probabilities


@needs_data
@pytest.mark.parametrize("config", NOISY_SETS.values(), ids=NOISY_SETS)
def test_suspects(config, capsys):
    rank = pytest.importorskip("cleanlab.rank")
    config = replace(config, data=str(Path(os.environ["NDSGD_DATA"], config.data)))
    data, _ = prepare(encoded(read_source(config), config), config)
    labels, areas = data.train.y, {}
    for method in ("ce", "auto"):
        trainer = Trainer(replace(config, method=method), data, None, World.current())
        for _ in range(config.epochs):
            trainer.run_epoch()
        findings = judge_network(data, trainer.model, trainer.audit, None)
        areas[method] = findings.figures(data.train)["suspects_auroc"]
    probabilities = out_of_fold_probabilities(config, data)
    # The epoch whose out-of-fold predictions best fit the noisy labels: no clean label is needed.
    stop = probabilities[:, torch.arange(len(labels)), labels].log().mean(1).argmax()
    for name, epoch in (("cleanlab", -1), ("cleanlab, stopped early", stop)):
        quality = rank.get_label_quality_scores(labels.numpy(), probabilities[epoch].numpy())
        areas[name] = roc_auc_score(labels == data.train.clean, quality)
    with capsys.disabled():
        print("\nArea under the ROC curve:", *(f"{name} {a:.4f};" for name, a in areas.items()))
    assert areas["auto"] > areas["cleanlab"]


def write_photos(folder, **counts):
    """The first images of CIFAR-10 as files, in the folders of the crowd's labels."""
    arrays = dict(np.load(Path(os.environ["NDSGD_DATA"], "cifar10n-worst.npz")))
    for split, count in counts.items():
        for number in range(count):
            place = folder / split / arrays["classes"][arrays[f"y_{split}"][number]]
            place.mkdir(parents=True, exist_ok=True)
            Image.fromarray(arrays[f"x_{split}"][number]).save(place / f"{number:05d}.png")
    return folder


@needs_data
@pytest.mark.parametrize(("kind", "target"), [("photos", 0.9), ("features", 0.963)])
def test_accuracy(kind, target, tmp_path, capsys):
    path = Path(os.environ["NDSGD_DATA"], "cifar10n-worst-dinov2.npz")
    if kind == "photos":
        path = write_photos(tmp_path / "photos", train=1500, test=500)
    main(["train", "--data", str(path), "--out", str(tmp_path / "run")])
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    config = Config(str(path))
    data = encoded(read_source(config), config)
    (x, y), test = (
        (torch.nn.functional.normalize(split.x).numpy(), split.y.numpy())
        for split in (data.train, data.test)
    )
    cleaned = pytest.importorskip("cleanlab.classification").CleanLearning(
        LogisticRegression(max_iter=300), seed=0, find_label_issues_kwargs={"n_jobs": 1}
    )
    peers = {"logistic regression": LogisticRegression(max_iter=300), "cleanlab": cleaned}
    scores = {name: peer.fit(x, y).score(*test) for name, peer in peers.items()}
    scores |= {"ours": summary["final_test_accuracy"], "noise": summary["estimated_noise_rate"]}
    with capsys.disabled():
        print(f"\n{kind}:", *(f"{name} {score:.2%};" for name, score in scores.items()))
    assert scores["ours"] > target


@needs_data
def test_embedding(race, tmp_path, monkeypatch):
    from transformers import pipeline

    config = Config(str(write_photos(tmp_path / "photos", train=48)))
    files = [str(file) for file in tmp_path.rglob("*.png")]

    def ours():
        monkeypatch.setenv("NDSGD_CACHE", tempfile.mkdtemp(dir=tmp_path))
        encoded(read_source(config), config)

    def theirs():
        pipeline("image-feature-extraction", IMAGE_ENCODER, pool=True)(files, batch_size=8)

    race("embedding 48 photos", ours, {"transformers' pipeline": theirs})
