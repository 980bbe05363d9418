import json
import statistics
import subprocess
import sys

import pytest

from ndsgd_kernels.train.cli import TRAIN_EXTRA, main
from ndsgd_kernels.train.trainer import Trainer


def read(path):
    return json.loads(path.read_text())


def test_compare_tabulates_and_trains_only_what_is_missing(ndsgd, tmp_path, monkeypatch, no_plots):
    line = "compare --methods ce sce --noises 0 0.6 --epochs 1 --seeds 0"
    ndsgd(line)
    trained, run_epoch = [], Trainer.run_epoch
    monkeypatch.setattr(
        Trainer, "run_epoch", lambda t: trained.append(t.config.seed) or run_epoch(t)
    )
    ndsgd(f"{line} 1")
    assert trained == [1] * 4
    summaries = map(read, (tmp_path / "run").glob("sce-noise0.6-*/summary.json"))
    last = [100 * summary["final_test_accuracy"] for summary in summaries]
    row = f"| 60% | sce | {statistics.mean(last):.2f} ± {statistics.stdev(last):.2f} |"
    assert row in (tmp_path / "run/table.md").read_text(encoding="utf-8")
    assert (tmp_path / "run/accuracy-by-noise.png").exists()


def test_tune_ignores_the_test_split_and_outlives_a_diverging_trial(
    ndsgd, npz, arrays, tmp_path, no_plots
):
    line = "tune --method ce --optimizer sgd --lr 1e-7 --try-lr 0.05 1e6 --try-batch-size 32"
    ndsgd(line)
    ndsgd(line, "other", data=npz(y_test=(arrays["y_test"] + 1) % 3))
    tuned = read(tmp_path / "run/tuned.json")
    assert tuned["chosen"] == {"lr": 0.05, "batch_size": 32}
    assert tuned == read(tmp_path / "other/tuned.json")


def test_tune_searches_all_four_settings_of_ndsgd(ndsgd, tmp_path, no_plots):
    ndsgd("tune --epochs 1")
    trials = read(tmp_path / "run/tuned.json")["trials"]
    for name in ("max_grad_norm", "sigma", "lr", "batch_size"):
        assert len({trial[name] for trial in trials}) >= 3


def test_options_override_a_preset_and_resume_recalls_them(ndsgd, tmp_path, no_plots, capsys):
    ndsgd("train --preset d2l-cifar10 --no-augment")
    config = read(tmp_path / "run/config.json")
    assert (config["lr_drops"], config["epochs"], config["augment"]) == ([40, 80], 3, False)
    first = capsys.readouterr().out
    main(["train", "--resume", "--out", str(tmp_path / "run")])
    assert capsys.readouterr().out == first


def test_demo(tmp_path, capsys, no_plots):
    main(["demo", "--out", str(tmp_path)])
    last = {
        f.parent.name.split("-")[0]: read(f)["final_test_accuracy"]
        for f in tmp_path.glob("*/summary.json")
    }
    assert min(last["ndsgd"], last["d2l"], last["auto"]) > last["ce"] + 0.05
    assert f"| 40% | d2l | {100 * last['d2l']:.2f} |" in capsys.readouterr().out


def test_without_the_extra_info_works_and_the_rest_says_what_to_install():
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({TRAIN_EXTRA}));"
        "from ndsgd_kernels.train.cli import main; main(['info']); main(['demo'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "knn" in done.stdout
    assert "pip install 'ndsgd_kernels[train]'" in done.stderr


@pytest.mark.parametrize("command", ["train", "compare", "tune"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--max-grad-norm" in capsys.readouterr().out
