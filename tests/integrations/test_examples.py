"""Each example runs, and learns its four classes."""

import re
import runpy
from pathlib import Path

import pytest

from tests.train.test_distributed import torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"


def accuracy(output):
    return float(re.search(r"accuracy (\S+)", output)[1])


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        ("mixed_precision", "torch"),
        ("lightning_callback", "lightning"),
        ("huggingface_trainer", "transformers"),
        ("accelerate_loop", "accelerate"),
    ],
)
def test_in_one_process(name, framework, capsys, monkeypatch, tmp_path):
    pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert accuracy(capsys.readouterr().out) > 0.8


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_on_two_ranks(kind):
    result = torchrun(EXAMPLES / "many_devices.py", kind)
    assert result.returncode == 0, result.stderr
    assert accuracy(result.stdout) > 0.8
