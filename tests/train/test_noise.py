import pytest
import torch

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import load_data
from ndsgd_kernels.train.noise import prepare


def prepared(path, **options):
    config = Config(data=str(path), **options)
    return prepare(load_data(config), config)


@pytest.mark.parametrize("kind", ["symmetric", "pair", "permutation"])
def test_only_training_labels_are_corrupted(npz, arrays, kind):
    data, matrix = prepared(npz(), noise=0.4, noise_kind=kind, train_size=100)
    assert (data.train.y != data.train.clean).sum() == 40
    assert data.train.clean.tolist() == arrays["y_train"][data.train.ids].tolist()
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


def test_a_matrix_from_a_spreadsheet(npz, tmp_path):
    (file := tmp_path / "matrix.csv").write_text('0.5;0.5;0;\n;;;\n0\t1\t0\n"0", "0", "1"\n')
    _, matrix = prepared(npz(), noise_matrix=str(file), method="forward")
    assert matrix.tolist() == [[0.5, 0.5, 0], [0, 1, 0], [0, 0, 1]]
    file.write_text("0,5;0,5;0\n0;1;0\n0;0;1\n")
    with pytest.raises(InputError, match=r"matrix\.csv.*such as 0\.25"):
        prepared(npz(), noise_matrix=str(file), method="forward")
