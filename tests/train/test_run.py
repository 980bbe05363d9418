import errno

import numpy as np
import pytest
import torch
from PIL import Image

from ndsgd_kernels.train import methods, plots, run_folder
from ndsgd_kernels.train.classifier import Classifier
from ndsgd_kernels.train.config import METHODS
from ndsgd_kernels.train.trainer import Trainer
from tests.train.files import rows_of


def weights(folder):
    return run_folder.read(folder / "model.pt")["weights"]


def interrupt(ndsgd, line, epochs, **where):
    left, run_epoch = iter(range(epochs)), Trainer.run_epoch

    def limited(trainer):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return run_epoch(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", limited)
        with pytest.raises(SystemExit, match="130"):
            ndsgd(line, **where)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns(ndsgd, no_plots, method):
    assert ndsgd(f"train --method {method} --noise 0.2")["final_test_accuracy"] > 0.9


def test_a_run_writes_its_model_and_pictures(ndsgd, arrays, tmp_path):
    summary = ndsgd("train --model cnn --noise 0.3 --lgd --csr --tsne --batch-size 128")
    folder = tmp_path / "run"
    assert {file.name for file in folder.iterdir()} - {".lock"} == set(run_folder.FILES) - {
        "checkpoint.pt"
    }
    for picture in folder.glob("*.png"):
        assert np.asarray(Image.open(picture).convert("L")).std() > 10
    predicted = np.array(Classifier.load(folder).predict(arrays["x_test"]), dtype=int)
    assert (predicted == arrays["y_test"]).mean() == pytest.approx(summary["final_test_accuracy"])
    assert summary["best_test_accuracy"] == max(row["test_accuracy"] for row in summary["history"])


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ("--method auto --model cnn-small --augment", 2),
        ("--method auto --model mlp-news", 7),
        ("--method ndsgd --anneal 0.01", 3),
        ("--method d2l --optimizer sgd --lr-drops 2 6", 5),
        ("--method sce --lgd --lgd-rounds 2", 11),
        ("--method ce", 0),
    ],
)
def test_resuming_equals_an_unbroken_run(ndsgd, no_plots, tmp_path, options, epochs):
    line = f"train --noise 0.4 --epochs 8 {options}"
    ndsgd(line, "whole")
    interrupt(ndsgd, line, epochs)
    ndsgd(f"{line} --resume")
    whole, resumed = tmp_path / "whole", tmp_path / "run"
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert (resumed / "suspects.csv").read_bytes() == (whole / "suspects.csv").read_bytes()


def test_an_existing_run_is_kept_unless_told(ndsgd, no_plots, npz, arrays, tmp_path):
    interrupt(ndsgd, "train", 1)
    (notes := tmp_path / "run/notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in notes.parent.iterdir()}
    for line, data, message in [
        ("train", npz(), "--overwrite"),
        ("train --resume --seed 1", npz(), "--seed 0, not 1"),
        ("train --overwrite --train-size 999", npz(), "--train-size"),
        ("train --overwrite", tmp_path / "absent", "does not exist"),
    ]:
        with pytest.raises(SystemExit, match=message):
            ndsgd(line, data=data)
    with pytest.raises(SystemExit, match="other data"):
        ndsgd("train --resume", data=npz(x_train=arrays["x_train"][::-1]))
    assert {file: file.read_bytes() for file in notes.parent.iterdir()} == before
    assert len(ndsgd("train --overwrite --epochs 2")["history"]) == 2
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:1000]),
        lambda path: torch.save({"version": 99}, path),
        lambda path: torch.save({"version": 1, "code": print}, path),
    ],
    ids=["truncated", "newer", "pickled code"],
)
def test_an_unusable_checkpoint_is_named(ndsgd, tmp_path, spoil):
    interrupt(ndsgd, "train", 1)
    spoil(tmp_path / "run/checkpoint.pt")
    with pytest.raises(SystemExit, match=r"cannot read .*checkpoint\.pt"):
        ndsgd("train --resume")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    run_folder.write(tmp_path / "checkpoint.pt", {"epoch": 1})
    with pytest.raises(TypeError, match="pickle"):
        run_folder.write(tmp_path / "checkpoint.pt", {"epoch": (n for n in ())})
    assert [run_folder.read(file) for file in tmp_path.iterdir()] == [{"epoch": 1}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--noise 40", "--noise must be at most 1"),
        ("--noise nan", "--noise"),
        ("--epochs 0", "--epochs"),
        ("--max-grad-norm 0", "--max-grad-norm"),
        ("--model cnn --batch-size 1", "--batch-size"),
        ("--noise-kind matrix", "--noise-matrix"),
        ("--method backward --noise 0.666666666", "inverted"),
        ("--optimizer sgd --lr 1e6", "diverged"),
    ],
)
def test_bad_settings_are_named(ndsgd, options, message):
    with pytest.raises(SystemExit, match=message):
        ndsgd(f"train {options}")


def test_each_method_has_its_class():
    assert tuple(methods.METHODS) == METHODS


@pytest.mark.parametrize("option", ["--overwrite", "--resume"])
def test_a_live_run_keeps_its_folder(ndsgd, no_plots, monkeypatch, option):
    run_epoch, refusals = Trainer.run_epoch, []

    def intruded(trainer):
        with pytest.raises(SystemExit, match="another ndsgd command is at work") as refusal:
            ndsgd(f"train --epochs 1 {option}")
        refusals.append(refusal)
        return run_epoch(trainer)

    monkeypatch.setattr(Trainer, "run_epoch", intruded)
    assert len(ndsgd("train --epochs 1")["history"]) == len(refusals) == 1


def test_a_full_disk_is_named_and_costs_no_finished_epoch(ndsgd, no_plots, tmp_path):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    interrupt(ndsgd, "train", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(SystemExit, match=r"cannot write .*checkpoint\.pt: No space left"):
            ndsgd("train --resume")
    assert len(run_folder.read(tmp_path / "run/checkpoint.pt")["history"]) == 1
    assert len(ndsgd("train --resume")["history"]) == 3


def test_held_out_samples_are_audited_and_not_called_a_test(
    ndsgd, npz, tmp_path, monkeypatch, capsys
):
    titles = []
    monkeypatch.setattr(plots, "contact_sheet", lambda *_: None)
    monkeypatch.setattr(plots, "_save", lambda figure, _: titles.append(figure.axes[0].get_title()))
    ndsgd("train", data=npz(x_test=None, y_test=None))
    assert titles == ["Held-out accuracy"]
    assert "Test" not in capsys.readouterr().out
    rows = rows_of(tmp_path / "run/suspects.csv")
    assert sorted(int(row["sample"]) for row in rows) == list(range(129))
    assert sum(row["split"] == "held out" for row in rows) == 13
