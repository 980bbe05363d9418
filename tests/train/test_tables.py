import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.classifier import Classifier
from ndsgd_kernels.train.data.cells import to_numbers
from ndsgd_kernels.train.data.samples import Notes
from ndsgd_kernels.train.data.sheets import read_sheet
from ndsgd_kernels.train.new_samples import read_new
from tests.train.files import load, put, read


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    heavy = np.arange(60) % 2
    words = np.array([["feather", "paper", "foam"], ["iron", "stone", "lead"]])
    return pd.DataFrame(
        {
            "id": np.arange(100, 160),
            "weight": (1500 * heavy + random.uniform(0, 900, 60)).round(2),
            "age": np.where(np.arange(60) % 7, random.integers(1, 9, 60), np.nan),
            "colour": random.choice(["red", "green", None], 60),
            "bought": pd.date_range("2024-01-05", periods=60, freq="3D").strftime("%Y-%m-%d"),
            "note": [f"made of {', '.join(random.choice(words[h], 7))}" for h in heavy],
            "serial": [f"SN-{n:04d}" for n in range(60)],
            "label": np.array(["light", "heavy"])[heavy],
        }
    )


@pytest.fixture
def table(tmp_path, frame):
    return put(tmp_path / "plain.csv", frame.to_csv(index=False))


def contents(source):
    columns = {
        c.name: (c.kind, pd.Series(c.values).fillna(-1).tolist()) for c in source.samples.columns
    }
    return columns, [source.classes[label] for label in source.labels]


def test_each_column_is_read_as_what_it_holds(table, frame):
    source = read(table)
    columns, labels = contents(source)
    kinds = {name: kind for name, (kind, _) in columns.items()}
    assert kinds == {
        "weight": "number",
        "age": "number",
        "colour": "category",
        "bought": "number",
        "note": "text",
    }
    assert columns["weight"][1] == frame.weight.tolist()
    assert np.diff(columns["bought"][1]).tolist() == [3] * 59
    assert labels == frame.label.tolist()
    assert source.samples.ids.tolist() == list(range(2, 62))
    assert sorted(name for names in source.notes.skipped.values() for name in names) == [
        "id",
        "serial",
    ]


SAVERS = {
    "tsv": lambda f: f.to_csv(index=False, sep="\t"),
    "european": lambda f: f.to_csv(index=False, sep=";", decimal=",", na_rep="#N/A"),
    "excel": lambda f: ("sep=,\r\n" + f.to_csv(index=False, lineterminator="\r\n")).encode(
        "utf-16"
    ),
    "title": lambda f: "Label\nExported today,,\n\n" + f.to_csv(index=False) + ",,,,,,,\n\n",
    "capitals": lambda f: f.rename(columns={"label": " Label"}).to_csv(index=False),
    "trailing": lambda f: f.to_csv(index=False).replace("\n", ",\n"),
    "units": lambda f: (
        f.to_csv(index=False).replace("\n", "\n,g,years,,,,,\n", 1) + "Total,9,,,,,,\n"
    ),
    "months": lambda f: f.assign(bought=pd.to_datetime(f.bought).dt.strftime("%b %d, %Y")).to_csv(
        index=False
    ),
    "errors": lambda f: f.assign(age=f.age.astype(object).fillna("#DIV/0!")).to_csv(index=False),
    "joined": lambda f: f[:30].to_csv(index=False) + f[30:].to_csv(index=False),
    "money": lambda f: f.assign(weight=f.weight.map("${:,.2f}".format)).to_csv(index=False),
    "dates": lambda f: f.assign(bought=pd.to_datetime(f.bought).dt.strftime("%d.%m.%Y")).to_csv(
        index=False
    ),
    "parquet": lambda f: f.assign(
        bought=pd.to_datetime(f.bought), colour=f.colour.astype("category")
    ).to_parquet(),
}


@pytest.mark.parametrize("way", SAVERS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, frame, table, way):
    file = put(tmp_path / ("a.parquet" if way == "parquet" else "a.csv"), SAVERS[way](frame))
    assert contents(read(file)) == contents(read(table))


@given(st.integers(-(10**9), 10**9), st.sampled_from([",.", ".,", " ,", "\u00a0,", "'."]))
def test_numbers_in_any_locale(cents, marks):
    written = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    negated = [f"({written.lstrip('-')})", f"{written.lstrip('-')}-"]
    for cell, value in zip([written, *negated], [cents, -abs(cents), -abs(cents)], strict=True):
        assert to_numbers(pd.Series([cell]), marks[1]) == pytest.approx([value / 100])


def test_a_stray_quote_in_a_tsv_swallows_no_row(tmp_path):
    file = put(tmp_path / "a.tsv", 'text\tlabel\n"he said\ta\nno more"\tb\n"x" y\tc\n')
    assert read_sheet(file, ["label"]).text.tolist() == ['"he said', 'no more"', '"x" y']


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda f: f.rename(columns={"label": "kind"}).to_csv(index=False),
            "only 'id', .*'kind'.*--label",
        ),
        (lambda f: f.to_csv(index=False).replace("SN-0003", "SN,3"), "row 5 of .* more cells"),
        (lambda f: f.assign(label=f.weight).to_csv(), "holds measurements"),
        (lambda f: f.assign(bought=["01/02/2024", "03/04/2024"] * 30).to_csv(), "day or the month"),
        (lambda f: f[["id", "label"]].to_csv(), "no column to learn from"),
        (lambda f: f[:0].to_csv(), "no rows"),
        (lambda f: "", "empty"),
    ],
    ids=range(7),
)
def test_faults_are_named(tmp_path, frame, spoil, message):
    with pytest.raises(InputError, match=message):
        read(put(tmp_path / "a.csv", spoil(frame)))


def test_whole_number_labels_in_any_spelling(tmp_path, frame):
    frame["label"] = ["9", "10.0", "9.0", "", "10", "-1"] * 10
    source = read(put(tmp_path / "a.csv", frame.to_csv()))
    assert (source.classes, len(source.samples)) == (["9", "10"], 40)


def test_columns_that_give_the_label_away_are_left_out(tmp_path, frame):
    file = put(tmp_path / "a.csv", frame.assign(label_id=frame.label == "heavy").to_csv())
    source = read(file, ignore=["Note"])
    assert [c.name for c in source.samples.columns] == ["weight", "age", "colour", "bought"]
    chosen = read(file, columns=["serial", "id"]).samples.columns
    assert [(c.name, c.kind) for c in chosen] == [("id", "number"), ("serial", "text")]
    with pytest.raises(InputError, match="--ignore names nite"):
        read(file, ignore=["nite"])


def test_splits_from_a_column_or_from_files(tmp_path, frame):
    frame["Split"] = ["train"] * 40 + ["val"] * 10 + ["test"] * 10
    for name, part in frame.groupby("Split"):
        put(tmp_path / "parts" / f"{name}.csv", part.drop(columns="Split").to_csv(index=False))
    for path in (put(tmp_path / "a.csv", frame.to_csv()), tmp_path / "parts"):
        source = read(path)
        assert source.splits.tolist() == ["train"] * 40 + ["validation"] * 10 + ["test"] * 10
    assert source.samples.ids[-1] == "test.csv:11"


def test_a_column_of_image_paths(pictures, tmp_path):
    rows = [f"{file.parent.name}\\{file.name},{file.parent.name}" for file in pictures.glob("*/*")]
    file = put(tmp_path / "a.csv", "\n".join(["photo,label", *rows, "gone.png,car"]))
    with pytest.raises(InputError, match="--images"):
        read(file)
    data = load(file, images=str(pictures))
    assert torch.equal(data.train.x[:, 2, 0, 0] == 255, data.train.y == 1)
    assert "gone.png" in data.source.describe()


def test_a_column_of_vectors(tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    pd.DataFrame({"vector": list(x), "label": [0, 1] * 10}).to_parquet(tmp_path / "a.parquet")
    data = load(tmp_path / "a.parquet")
    assert data.train.x.tolist() == x[data.train.rows].tolist()


def test_columns_that_say_nothing_do_not_choose_the_neighbours(tmp_path):
    x = np.random.default_rng(0).uniform(size=(400, 10))
    table = pd.DataFrame(x).add_prefix("x").assign(label=x[:, 0] > 0.5)
    spread = load(put(tmp_path / "a.csv", table.to_csv())).train.x.var(0)
    assert spread[0] > 3 * spread[1:].sum()


def test_the_saved_model_labels_rows(ndsgd, no_plots, table, frame, tmp_path):
    ndsgd("train --method ce --epochs 10", data=table)
    classifier = Classifier.load(tmp_path / "run")
    new = frame.drop(columns=["label", "id"])[:6].iloc[:, ::-1].assign(colour="mauve", age=None)
    saved = put(tmp_path / "new.csv", new.to_csv(sep=";", decimal=","))
    assert classifier.predict(new) == classifier.predict(saved) == frame.label[:6].tolist()
    european = put(saved, new[:1].assign(weight="190,125").to_csv(sep=";"))
    assert read_new(european, None, classifier.encoding, Notes()).columns[0].values == [190.125]
    with pytest.raises(InputError, match="no column named 'weight'"):
        classifier.predict(new.drop(columns="weight"))
    with pytest.raises(InputError, match="'bought' held dates in training, and now holds '45306'"):
        classifier.predict(new.assign(bought=45306))
