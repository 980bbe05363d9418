import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from ndsgd_kernels.train.spreadsheet import as_text
from tests.train.files import rows_of


@pytest.mark.parametrize("name", ["cat", "7", "-1", "7/1.png", "../a.txt", "été", "marlin", "may"])
def test_ordinary_names_are_unchanged(name):
    assert as_text(name) == name


@pytest.mark.parametrize(
    "name",
    [
        "=1+1",
        "+a/1.png",
        "-a",
        "@a",
        "\t=1",
        " =1",
        "007",
        "1e5",
        "1-2",
        "MARCH1",
        "Sep-02",
        "TRUE",
    ],
)
def test_what_a_spreadsheet_would_change_is_marked_as_text(name):
    assert as_text(name).startswith("'")


def test_a_formula_after_a_semicolon():
    assert as_text("a;=1+1") == "a;'=1+1"


def test_suspects_name_the_source_rows(ndsgd, npz, arrays, tmp_path):
    names, clean = np.array(["=cmd()", "$x^$", "b,c"]), arrays["y_train"]
    given = np.where(np.arange(129) % 10, clean, (clean + 1) % 3)
    data = npz(y_train=names[given], y_train_clean=names[clean], y_test=names[arrays["y_test"]])
    summary = ndsgd("train --method ce --train-size 100 --epochs 6", data=data)
    rows = [row for row in rows_of(tmp_path / "run/suspects.csv") if row["split"] == "train"]
    samples = [int(row["sample"]) for row in rows]
    assert len(set(samples)) == 100
    assert [row["label"] for row in rows] == [as_text(name) for name in names[given[samples]]]
    assert [row["suggested"] for row in rows[:5]] == [
        as_text(name) for name in names[clean[samples[:5]]]
    ]
    expected = roc_auc_score((given != clean)[samples], -torch.arange(100))
    assert summary["suspects_auroc"] == pytest.approx(expected)
    assert expected > 0.95
