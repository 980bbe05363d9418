import gzip
import hashlib
import pickle
import struct
import sys

import numpy as np
import pytest
from scipy.io import savemat
from torchvision import datasets

from ndsgd_kernels.train import InputError
from tests.train.files import load

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 10


def write_mnist(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", PIXELS[:, 0]), ("labels-idx1", LABELS)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())


def checksum(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("inside", ["", "MNIST", "MNIST/raw"])
def test_mnist_from_the_root_or_its_own_folder(tmp_path, inside):
    write_mnist(tmp_path / "MNIST/raw")
    data = load(tmp_path / inside)
    assert data.train.x.tolist() == PIXELS[:, :1].tolist()
    assert data.test.y.tolist() == LABELS.tolist()


def test_gzipped_idx_files_in_any_folder_need_no_torchvision(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    write_mnist(folder := tmp_path / "downloads")
    for file in list(folder.iterdir()):
        file.with_suffix(".gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    assert load(folder).test.x.tolist() == PIXELS[:, :1].tolist()
    assert load(folder, dataset="fashion-mnist").classes == datasets.FashionMNIST.classes
    (tmp_path / "train_32x32.mat").touch()
    with pytest.raises(InputError, match="svhn needs torchvision"):
        load(tmp_path)


def test_two_data_sets_need_a_choice(tmp_path):
    write_mnist(tmp_path / "MNIST/raw")
    write_mnist(tmp_path / "FashionMNIST/raw")
    with pytest.raises(InputError, match="--dataset"):
        load(tmp_path)
    assert load(tmp_path, dataset="fashion-mnist").classes[1] == "Trouser"
    assert load(tmp_path / "FashionMNIST").classes[1] == "Trouser"
    with pytest.raises(InputError, match="--download"):
        load(tmp_path, dataset="svhn")


def test_download_is_left_to_torchvision(tmp_path, monkeypatch):
    monkeypatch.setattr(
        datasets.MNIST, "download", lambda _: write_mnist(tmp_path / "new/MNIST/raw")
    )
    assert len(load(tmp_path / "new", dataset="mnist", download=True).train) == 12


def test_a_truncated_file_is_named(tmp_path):
    write_mnist(tmp_path / "MNIST/raw")
    file = tmp_path / "MNIST/raw/t10k-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=file.name):
        load(tmp_path)


@pytest.mark.parametrize("kind", [datasets.CIFAR10, datasets.CIFAR100])
def test_cifar_is_unpickled_only_with_the_right_checksum(tmp_path, monkeypatch, kind):
    folder = tmp_path / kind.base_folder
    folder.mkdir()
    batch, meta = folder / kind.train_list[0][0], folder / kind.meta["filename"]
    batch.write_bytes(pickle.dumps({"data": PIXELS.reshape(12, -1), "labels": LABELS.tolist()}))
    meta.write_bytes(pickle.dumps({kind.meta["key"]: list("abcdefghij")}))
    with pytest.raises(InputError, match=f"{batch.name}: it differs"):
        load(tmp_path)
    for name in ("train_list", "test_list"):
        monkeypatch.setattr(kind, name, [[batch.name, checksum(batch)]])
    monkeypatch.setitem(kind.meta, "md5", checksum(meta))
    data = load(tmp_path)
    assert (data.train.x.tolist(), data.classes[2]) == (PIXELS.tolist(), "c")


def test_svhn(tmp_path, monkeypatch):
    for split in ("train", "test"):
        file = tmp_path / f"{split}_32x32.mat"
        savemat(
            file, {"X": PIXELS.transpose(2, 3, 1, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
        )
        monkeypatch.setitem(datasets.SVHN.split_list, split, ["", file.name, checksum(file)])
    data = load(tmp_path)
    assert (data.train.x.tolist(), data.train.y.tolist()) == (PIXELS.tolist(), LABELS.tolist())
