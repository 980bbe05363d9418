import pytest
import torch

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.matrix import read_matrix
from ndsgd_kernels.train.noise import prepare
from tests.train.files import load, put


def prepared(path, **options):
    return prepare(load(path), Config(**options))


@pytest.mark.parametrize("kind", ["symmetric", "pair", "permutation"])
def test_only_training_labels_are_corrupted(npz, arrays, kind):
    data, matrix = prepared(npz(), noise=0.4, noise_kind=kind, train_size=100)
    assert (data.train.y != data.train.clean).sum() == 40
    assert data.train.clean.tolist() == arrays["y_train"][data.train.rows].tolist()
    assert data.test.y.tolist() == arrays["y_test"].tolist()
    assert matrix.diagonal().tolist() == pytest.approx([0.6] * 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_matrix_corrupts_only_when_asked(npz, arrays, tmp_path, encoding):
    (file := tmp_path / "matrix.csv").write_bytes(
        b"0,1,0\r\n0,1,0\r\n0,0,1\r\n".decode().encode(encoding)
    )
    data, matrix = prepared(npz(), noise_matrix=str(file), method="forward")
    assert data.train.y.tolist() == arrays["y_train"].tolist()
    assert matrix.argmax(1).tolist() == [1, 1, 2]
    data, _ = prepared(npz(), noise_matrix=str(file), noise_kind="matrix")
    assert torch.equal(data.train.y, data.train.clean.clamp(min=1))


@pytest.mark.parametrize(
    "text",
    [
        '0.5;0.5;0;\n;;;\n0\t1\t0\n"0", "0", "1"\n',
        "0,5;0,5;0\n0;1;0\n0;0;1\n",
        '"0,5","0,5",0\n0,1,0\n0,0,1\n',
        "# P\n5.0e-01 5.0e-01 0\n0   1   0\n0 0 1\n",
        "50%,50%,0%\n0%,100%,0%\n0%,0%,100%\n",
        "50 %;50 %;0\n0;100 %;0\n0;0;100,0 %\n",
        "50,50,0\n0,100,0\n0,0,100\n",
        ",0,1,2\n0,0.5,0.5,0\n1,0,1,0\n2,0,0,1\n",
        "ant,bee,cat\n0.5,0.5,0\n0,1,0\n0,0,1\n",
        "Noise\ntrue,Cat,Ant,Bee\nBee,0,0,1\nCat,1,0,0\nAnt,0,0.5,0.5\n",
    ],
)
def test_a_matrix_from_a_spreadsheet(tmp_path, text):
    matrix = read_matrix(put(tmp_path / "matrix.csv", text), ["ant", "bee", "cat"])
    assert matrix.tolist() == [[0.5, 0.5, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,5,0,5\n0,1\n", "such as 0.25"),
        ("1,0\n0,x\n", "such as 0.25"),
        ("ant,dog\n1,0\n0,1\n", "names the classes ant, dog"),
        ("0.5,0.4\n0,1\n", "sum"),
    ],
)
def test_a_faulty_matrix_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"matrix\.csv.*{message}"):
        read_matrix(put(tmp_path / "matrix.csv", text), ["ant", "bee"])
