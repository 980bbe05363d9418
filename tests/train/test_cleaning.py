"""The loop of a person who cleans data: audit, edit the CSV, pass it back, predict."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest

from ndsgd_kernels.train import InputError, run_folder
from ndsgd_kernels.train.classifier import Classifier
from ndsgd_kernels.train.cli import main
from tests.train.files import put, read, rows_of, save_rows
from tests.train.test_run import interrupt

NAMES = np.array(["=cat", "<b>dog</b>", "007"])
# Rows as a spreadsheet numbers them.
WRONG = [2, 13, 24, 35, 46, 57]


@pytest.fixture
def frame():
    true = np.arange(240) % 3
    x = np.random.default_rng(0).normal(size=(240, 3)) + 12 * np.eye(3)[true]
    given = (true + np.isin(np.arange(2, 242), WRONG)) % 3
    return pd.DataFrame(x.round(3), columns=list("abc")).assign(label=NAMES[given])


@pytest.fixture
def table(tmp_path, frame):
    return put(tmp_path / "table.csv", frame.to_csv(index=False))


@pytest.fixture
def audit(tmp_path, table):
    def run(*options, data=table):
        main(["audit", "--data", str(data), "--out", str(tmp_path / "audit"), *map(str, options)])
        return tmp_path / "audit/suspects.csv"

    return run


def edit(file, fixes, column="fix", **dialect):
    rows = rows_of(file)
    for row in rows:
        row[column] = fixes.get(int(row["sample"]), row[column])
    return save_rows(file, rows, **dialect)


def flagged(file):
    return sorted(int(row["sample"]) for row in rows_of(file) if row["wrong"] == "yes")


def test_the_audit_finds_the_wrong_labels(audit, tmp_path, capsys):
    rows = rows_of(file := audit())
    assert len(rows) == 240
    assert flagged(file) == sorted(int(row["sample"]) for row in rows[:6]) == WRONG
    assert all(row["suggested"] == f"'{NAMES[(int(row['sample']) - 2) % 3]}" for row in rows)
    assert json.loads((tmp_path / "audit/audit.json").read_text())["flagged"] == 6
    assert capsys.readouterr().out.startswith("Read 240 samples in 3 classes")


def test_the_page_stands_alone_and_shows_text_as_text(audit, tmp_path):
    audit()
    page = (tmp_path / "audit/report.html").read_text(encoding="utf-8")
    assert page.count('class="row suspect"') == 6
    assert "&lt;b&gt;dog" in page
    assert not re.search('<b>dog|<script|<link|src="(?!data:)|https?:', page)


def test_duplicates_are_noted_with_their_pictures(audit, npz, arrays, tmp_path):
    arrays["x_test"][0], arrays["x_train"][1] = arrays["x_train"][3], arrays["x_train"][2]
    notes = {row["sample"]: row["notes"] for row in rows_of(audit(data=npz()))}
    assert notes["1"] == notes["2"] == "duplicate group 1, labels differ"
    assert notes["3"] == notes["test/0"] == "duplicate group 2, shared between splits"
    assert (tmp_path / "audit/report.html").read_text(encoding="utf-8").count(
        "data:image/jpeg"
    ) >= 4


def test_fixes_apply_and_are_carried_along(audit, table):
    before = table.read_bytes()
    file = edit(
        audit(), {2: "accept", 13: "007", 24: " Keep", 35: "drop"}, delimiter=";", encoding="utf-16"
    )
    assert flagged(audit("--fixes", file)) == [46, 57]
    assert flagged(audit("--fixes", edit(file, {46: "keep"}))) == [57]
    source = read(table, fixes=str(file))
    assert [source.classes[source.labels[row - 2]] for row in (2, 13, 24)] == ["=cat", "007", "007"]
    assert source.samples.ids[source.rows("dropped")].tolist() == [35]
    assert "Fixes: 2 relabelled, 2 confirmed, 1 dropped" in source.describe()
    assert table.read_bytes() == before


def test_typing_over_the_label_is_a_fix(audit, table):
    source = read(table, fixes=str(edit(audit(), {2: "=CAT"}, "label")))
    assert source.samples.ids[source.labels != source.written].tolist() == [2]


def test_fixes_follow_their_samples_through_a_sort(audit, frame, tmp_path):
    file = edit(audit(), {2: "accept", 13: "drop", 24: "accept"})
    frame.loc[24 - 2, "a"] = 0.125
    changed = put(tmp_path / "sorted.csv", frame[::-1].to_csv(index=False, sep=";", decimal=","))
    source = read(changed, fixes=str(file))
    assert source.samples.ids[source.checked].tolist() == [243 - 13, 243 - 2]
    assert source.notes.skipped["fixes whose sample or label has changed"] == ["24"]
    assert rows_of(audit("--fixes", file, data=changed))[-1]["fix"] == "accept"


def test_a_hand_written_list_of_fixes(pictures, tmp_path):
    file = put(tmp_path / "fixes.csv", "Sample,Fix\ncar\\3.PNG,train\n")
    source = read(pictures, fixes=str(file))
    assert source.samples.ids[source.labels != source.written].tolist() == ["car/3.PNG"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample,fix\n2,=cta\n", "row 2 of .* '=cta', which is no class.*'=cat'"),
        ("sample,fix\n2,keep\n2,drop\n", "row 3 of .* contradicts row 2"),
        ("sample,fix\n999,keep\n", "other data"),
        ("sample,verdict\n2,keep\n", "column named fix"),
    ],
)
def test_faulty_fixes_are_named(table, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(table, fixes=str(put(tmp_path / "fixes.csv", text)))


def test_edits_are_never_replaced_unasked(audit):
    file = edit(audit(), {2: "keep"})
    for _ in range(2):
        with pytest.raises(SystemExit, match="may hold your fixes"):
            audit()
        audit("--fixes", file)
    assert flagged(audit("--overwrite")) == flagged(audit()) == WRONG


def test_a_run_keeps_the_fixes_that_it_overwrites(ndsgd, no_plots, table, tmp_path):
    ndsgd("train", data=table)
    file = edit(tmp_path / "run/suspects.csv", dict.fromkeys(WRONG, "accept"))
    interrupt(ndsgd, f"train --overwrite --fixes {file}", 1, data=table)
    assert ndsgd("train --resume", data=table)["flagged"] == 0
    assert sorted(int(row["sample"]) for row in rows_of(file) if row["fix"]) == WRONG


def test_predict_prints_a_table(ndsgd, no_plots, posts, tmp_path, capsys):
    ndsgd("train --method ce --epochs 10", data=posts)
    predict = ["predict", "--run", str(tmp_path / "run")]
    capsys.readouterr()
    main([*predict, "--text", "=moon rocket", "bread and soup"])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(row["sample"], row["label"]) for row in rows] == [
        ("'=moon rocket", "space"),
        ("bread and soup", "food"),
    ]
    assert rows[0]["probability"] == rows[0]["p(space)"]
    assert float(rows[0]["p(food)"]) + float(rows[0]["p(space)"]) == pytest.approx(1, abs=1e-3)

    rows = put(tmp_path / "rows.csv", "id,Text\n7,comet star\n8,apple soup\n")
    assert Classifier.load(tmp_path / "run").predict(rows) == ["space", "food"]

    put(posts / "test/photo.png", b"\0")
    main([*predict, str(posts / "test"), "--out", str(tmp_path / "new.csv")])
    assert [row["label"] for row in rows_of(tmp_path / "new.csv")] == ["food"] * 3 + ["space"] * 3
    assert "photo.png" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="--overwrite"):
        main([*predict, str(posts / "test"), "--out", str(tmp_path / "new.csv")])


def test_predict_takes_an_array(ndsgd, no_plots, npz, arrays, tmp_path, capsys):
    ndsgd("train --method ce")
    capsys.readouterr()
    main(["predict", "--run", str(tmp_path / "run"), str(npz())])
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [int(row["label"]) for row in rows] == arrays["y_test"].tolist()
    with pytest.raises(SystemExit, match="takes an array"):
        main(["predict", "--run", str(tmp_path / "run"), "--text", "cat"])


def test_rows_are_duplicates_only_if_every_column_agrees(audit, frame, tmp_path):
    frame["idle"] = np.arange(240) / 7
    twins = pd.concat([frame, frame[5:6], frame[8:9].assign(idle=1.2)])
    rows = rows_of(audit(data=put(tmp_path / "twins.csv", twins.to_csv(index=False))))
    assert sorted(int(row["sample"]) for row in rows if "duplicate" in row["notes"]) == [7, 242]


def test_features_that_say_nothing_flag_nothing(audit, tmp_path, capsys):
    random = np.random.default_rng(0)
    np.savez(tmp_path / "a.npz", x=random.normal(size=(200, 8)), y=random.integers(0, 2, 200))
    rows = rows_of(audit(data=tmp_path / "a.npz"))
    assert {(row["wrong"], row["score"]) for row in rows} == {("", "")}
    assert "No label is flagged, because" in capsys.readouterr().out
    assert "row suspect" not in (tmp_path / "audit/report.html").read_text(encoding="utf-8")


def test_auto_does_not_overrule_a_person(ndsgd, no_plots, table, tmp_path):
    fixes = put(
        tmp_path / "fixes.csv", "sample,fix\n" + "".join(f"{n},keep\n" for n in range(2, 42))
    )
    interrupt(ndsgd, f"train --noise 0.3 --epochs 6 --fixes {fixes}", 5, data=table)
    targets = run_folder.read(tmp_path / "run/checkpoint.pt")["auto"]["targets"]
    source = read(table, fixes=str(fixes))
    checked = source.checked[source.rows("train")]
    assert (targets[checked].amax(1) == 1).all()
    assert (targets[~checked].amax(1) < 1).any()


def test_wrong_held_out_labels_are_not_held_against_the_model(ndsgd, no_plots, frame, tmp_path):
    frame.loc[::4, "label"] = np.roll(frame.label[::4], 1)
    summary = ndsgd("train", data=put(tmp_path / "a.csv", frame.to_csv()))
    assert summary["final_test_accuracy"] < 0.9
    assert summary["unflagged_accuracy"] == 1
