"""Run folders that release 0.1.0 wrote still open, predict the same, and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ndsgd_kernels.train import run_folder
from ndsgd_kernels.train.classifier import Classifier
from ndsgd_kernels.train.cli import main

RUNS = Path(__file__).parent / "runs"
EXPECTED = json.loads((RUNS / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _quick(tmp_path, monkeypatch):
    monkeypatch.setenv("NDSGD_CACHE", str(tmp_path / "cache"))
    for name in ("curves", "contact_sheet"):
        monkeypatch.setattr(f"ndsgd_kernels.train.plots.{name}", lambda *_: None)


def data_of(name):
    kind = name.split("-")[0]
    return RUNS / "data" / ("vectors.npz" if kind == "vectors" else kind)


def resume(name, tmp_path):
    folder = shutil.copytree(RUNS / name, tmp_path / name)
    main(["train", "--resume", "--out", str(folder), "--data", str(data_of(name))])
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_a_saved_model_predicts_as_it_did(name):
    path = data_of(name)
    samples = np.load(path)["x_train"][:10] if path.is_file() else path
    expected = torch.tensor(EXPECTED[name]).softmax(1).numpy()
    assert Classifier.load(RUNS / name).probabilities(samples) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_finished_run_is_left_as_it_is(name, tmp_path):
    folder = resume(name, tmp_path)
    for file in (RUNS / name).iterdir():
        assert (folder / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("name", EXPECTED)
def test_an_unfinished_run_ends_as_its_finished_twin(name, tmp_path):
    folder = resume(f"{name}-unfinished", tmp_path)
    ours, theirs = (run_folder.read(run / "model.pt") for run in (folder, RUNS / name))
    assert ours["classes"] == theirs["classes"]
    torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=2e-3)


def test_compare_carries_on_among_earlier_runs(tmp_path, capsys):
    shutil.copytree(RUNS / "vectors-d2l", tmp_path / "d2l-noise0-seed0")
    options = "--epochs 6 --batch-size 16 --optimizer sgd --lr 0.05 --lgd --train-size 60"
    options += " --methods d2l --seeds 0 1"
    main(["compare", "--data", str(data_of("vectors")), "--out", str(tmp_path), *options.split()])
    assert "| 0% | d2l |" in capsys.readouterr().out


def test_an_edited_list_of_suspects_serves_as_fixes(tmp_path, capsys):
    header, first, *rest = (RUNS / "texts-sce/suspects.csv").read_text().splitlines()
    sample, label, *_ = first.split(",")
    edited = f"{sample},{'space' if label == 'food' else 'food'},,"
    (file := tmp_path / "suspects.csv").write_text("\n".join([header, edited, *rest]))
    options = ["--fixes", str(file), "--model", "mlp", "--out", str(tmp_path / "audit")]
    main(["audit", "--data", str(data_of("texts")), *options])
    assert "Fixes: 1 relabelled, 0 confirmed" in capsys.readouterr().out
