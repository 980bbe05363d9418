"""Each example runs and learns its four classes, as it is now and as release 0.1.0 had it."""

import re
import runpy
from pathlib import Path

import pytest

from tests.train.test_distributed import torchrun

ROOT = Path(__file__).parents[2]


def versions(name):
    """Today's file, and the released one if there is one that differs."""
    now, old = (ROOT / folder / f"{name}.py" for folder in ("examples", "tests/released/examples"))
    return [now, old] if old.exists() and old.read_bytes() != now.read_bytes() else [now]


def accuracy(output):
    return float(re.search(r"accuracy (\S+)", output)[1])


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        ("mixed_precision", "torch"),
        ("lightning_callback", "lightning"),
        ("huggingface_trainer", "transformers"),
        ("accelerate_loop", "accelerate"),
        ("preferences", "trl"),
    ],
)
def test_in_one_process(name, framework, capsys, monkeypatch, tmp_path):
    pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    for path in versions(name):
        runpy.run_path(str(path))
        assert accuracy(capsys.readouterr().out) > 0.8


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_on_two_ranks(kind):
    for path in versions("many_devices"):
        result = torchrun(path, kind)
        assert result.returncode == 0, result.stderr
        assert accuracy(result.stdout) > 0.8
