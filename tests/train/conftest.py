import json

import numpy as np
import pytest
from PIL import Image

from ndsgd_kernels.train.cli import main
from tests.train.files import put

WORDS = {"food": "café bread cheese apple soup", "space": "rocket orbit moon comet star"}


@pytest.fixture(autouse=True)
def _own_cache_and_no_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("NDSGD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def pictures(tmp_path):
    for name, colour in (("car", "red"), ("train", "blue")):
        for n in range(10):
            put(tmp_path / "pictures" / name / f"{n}.PNG", Image.new("RGB", (6 + n, 8), colour))
    return tmp_path / "pictures"


@pytest.fixture
def posts(tmp_path):
    random = np.random.default_rng(0)
    for split, count in (("train", 20), ("test", 3)):
        for name, words in WORDS.items():
            for n in range(count):
                text = " ".join([*random.choice(words.split(), 4 + n), f"only{split}"])
                put(tmp_path / "posts" / split / name / str(n), text)
    return tmp_path / "posts"


@pytest.fixture
def arrays():
    """Three classes of 6×6 images, told apart by a bright row."""
    random = np.random.default_rng(0)
    y = np.arange(159) % 3
    x = random.integers(0, 120, (159, 6, 6), dtype=np.uint8)
    x[np.arange(159), 2 * y] += 120
    return {"x_train": x[:129], "y_train": y[:129], "x_test": x[129:], "y_test": y[129:]}


@pytest.fixture
def npz(tmp_path, arrays):
    """Saves `arrays`, with changes; None leaves an array out."""

    def save(**changes):
        path = tmp_path / "data.npz"
        np.savez(path, **{key: a for key, a in (arrays | changes).items() if a is not None})
        return path

    return save


@pytest.fixture
def ndsgd(tmp_path, npz):
    """Runs a subcommand on `npz()` into tmp_path / out, and returns its summary if it has one."""
    default = tmp_path / "default.npz"
    npz().rename(default)

    def run(line, out="run", data=default):
        command, *options = line.split()
        usual = ["--model", "mlp", "--epochs", "3", "--batch-size", "32", "--lr", "0.001"]
        main([command, "--data", str(data), "--out", str(tmp_path / out), *usual, *options])
        summary = tmp_path / out / "summary.json"
        return json.loads(summary.read_text()) if summary.exists() else None

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than these tests' training."""
    for name in ("curves", "contact_sheet"):
        monkeypatch.setattr(f"ndsgd_kernels.train.plots.{name}", lambda *_: None)
