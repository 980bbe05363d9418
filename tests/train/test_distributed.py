"""Two ranks under torchrun, with gloo on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ndsgd_kernels.train import run_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback device")


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    return subprocess.run(
        [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )


def weights(folder):
    return run_folder.read(folder / "model.pt")["weights"]


def test_two_ranks_train_as_one_and_resume_after_one_dies(ndsgd, npz, arrays, tmp_path, no_plots):
    data = npz(x_train=arrays["x_train"][:128], y_train=arrays["y_train"][:128])
    options = "--noise 0.4 --epochs 8 --batch-size 32 --lr 0.01"

    died = torchrun("-m", "tests.train.ranks", data, tmp_path, options)
    assert died.returncode != 0
    assert "SIGKILL" in died.stderr, died.stderr
    assert len(run_folder.read(tmp_path / "broken/checkpoint.pt")["history"]) == 4

    resumed = torchrun(
        "-m", "--", "ndsgd_kernels.train", "train", "--resume", "--out", tmp_path / "broken"
    )
    assert resumed.stdout.count("Test accuracy") == 1, resumed.stderr
    torch.testing.assert_close(
        weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0
    )

    for method in ("ndsgd", "auto"):
        ndsgd(f"train {options} --method {method} --optimizer sgd", "single-" + method, data)
        torch.testing.assert_close(
            weights(tmp_path / method), weights(tmp_path / f"single-{method}"), rtol=0, atol=1e-4
        )
