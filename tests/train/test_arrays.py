import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import load_data


def load(path):
    return load_data(Config(data=str(path)))


@pytest.mark.parametrize(
    ("spell", "classes"),
    [
        (lambda y: y + 1, ["1", "2", "3"]),
        (lambda y: np.array([-1, 2, 10])[y], ["-1", "2", "10"]),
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
    assert sorted([*data.train.ids, *data.test.ids]) == list(range(129))
    assert torch.equal(data.test.x[:, 0], torch.from_numpy(arrays["x_train"][data.test.ids]))


def test_a_class_only_in_the_test_split_is_pointed_out(npz, arrays):
    with pytest.warns(UserWarning, match="lacks: '3'"):
        load(npz(y_test=arrays["y_test"] + 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": np.arange(128) % 3}, "x_train has 129 samples but y_train has 128"),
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
