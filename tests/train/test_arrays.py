import io
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.train import InputError
from tests.train.files import load, read


@pytest.mark.parametrize(
    ("spell", "classes"),
    [
        (lambda y: y + 1, ["1", "2", "3"]),
        (lambda y: np.array([-3, -1, 10])[y], ["-3", "-1", "10"]),
        (lambda y: y[:, None].astype(np.float32), ["0", "1", "2"]),
        (lambda y: np.eye(3)[y], ["0", "1", "2"]),
        (lambda y: np.array(["ant", "bée ", "cat"])[y], ["ant", "bée", "cat"]),
        (lambda y: np.array([b"a", b"b", b"c"])[y], ["a", "b", "c"]),
    ],
)
def test_labels_in_any_spelling(npz, arrays, spell, classes):
    data = load(npz(y_train=spell(arrays["y_train"]), y_test=spell(arrays["y_test"])))
    assert data.classes == classes
    assert data.train.y.tolist() == arrays["y_train"].tolist()
    assert data.test.y.tolist() == arrays["y_test"].tolist()


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: x,
        lambda x: x[:, None],
        lambda x: x[..., None],
        np.asfortranarray,
        lambda x: x.astype(">f8"),
    ],
)
def test_images_in_any_layout(npz, arrays, lay_out):
    data = load(npz(x_train=lay_out(arrays["x_train"])))
    assert data.train.x.tolist() == arrays["x_train"][:, None].tolist()


def test_class_names(npz):
    assert load(npz(classes=np.array(["x", "y", "z"]))).classes == ["x", "y", "z"]


def test_a_missing_test_split_is_held_out(npz, arrays):
    data = load(npz(x_test=None, y_test=None))
    assert data.test_is_held_out
    assert sorted([*data.train.rows, *data.test.rows]) == list(range(129))
    assert torch.equal(data.test.x[:, 0], torch.from_numpy(arrays["x_train"][data.test.rows]))


def test_a_class_only_in_the_test_split_is_pointed_out(npz, arrays):
    assert "lacks: '3'" in read(npz(y_test=arrays["y_test"] + 1)).describe()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": np.arange(128) % 3}, "x_train has 129 samples but y_train has 128"),
        ({"x_train": None, "pixels": np.zeros(3)}, "or x and y; it holds .*pixels"),
        ({"y_test": None}, "no array named y_test"),
        ({"x_test": np.zeros((30, 5, 5))}, "shapes"),
        ({"x_test": np.full((30, 6, 6), np.nan)}, r"x_test\[0\]"),
        ({"y_test": np.full(30, 0.5)}, r"y_test\[0\] is 0.5"),
        ({"y_test": np.full(30, "cat")}, "lacks: 'cat'"),
        ({"y_train": np.zeros(129)}, "only one class"),
        ({"y_train": np.full(129, print, dtype=object)}, "y_train of"),
    ],
)
def test_faults_are_named(npz, changes, message):
    with pytest.raises(InputError, match=message) as error:
        load(npz(**changes))
    assert "data.npz" in str(error.value)


@given(place=st.integers(300, 4000), cut=st.booleans())
def test_a_damaged_file_is_named(npz, place, cut):
    path = npz()
    content = bytearray(path.read_bytes())
    content[place] ^= 0xFF
    path.write_bytes(content[:place] if cut else content)
    with pytest.raises(InputError, match=r"data\.npz"):
        load(path)


@pytest.mark.parametrize(
    ("x", "y"), [("X", "y"), ("features", "labels"), ("train_images", "train_y")]
)
def test_arrays_under_other_usual_names(tmp_path, arrays, x, y):
    np.savez(tmp_path / "a.npz", **{x: arrays["x_train"], y: arrays["y_train"]}, ids=np.arange(129))
    source = read(tmp_path / "a.npz")
    assert source.labels.tolist() == arrays["y_train"].tolist()
    assert "not samples or labels (1): ids" in source.describe()


def test_a_validation_split_is_scored_only_without_a_test_split(npz, arrays):
    extra = {"x_val": arrays["x_test"][:9], "y_val": arrays["y_test"][:9]}
    data = load(npz(**extra))
    assert (len(data.train), len(data.validation), len(data.test)) == (129, 9, 30)
    data = load(npz(**extra, x_test=None, y_test=None))
    assert (len(data.train), len(data.test), data.test_is_held_out) == (129, 9, False)


def test_a_header_that_claims_forty_terabytes(tmp_path, ndsgd):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(SystemExit, match=r"cannot read x_train of .*a\.npz"):
        ndsgd("train", data=tmp_path / "a.npz")
