import numpy as np
import pytest
import torch
from PIL import Image

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.classifier import Classifier
from tests.train.files import load, put, read


def lay_out(root, folders, count=4):
    for number, folder in enumerate(folders.split()):
        for n in range(count):
            put(root / folder / f"{n}.png", Image.new("L", (2, 2), 10 * number + n))
    return root


def counts(source):
    """The samples of each split and class, with those held out among the training ones."""
    names = [
        f"{split.replace('held out', 'train')}/{source.classes[label]}"
        for split, label in zip(source.splits, source.labels, strict=True)
    ]
    return {name: names.count(name) for name in names}


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (
            "seg_train/cat seg_train/dog seg_test/cat seg_test/dog",
            "train/cat train/dog test/cat test/dog",
        ),
        (
            "s_train/s_train/cat s_train/s_train/dog s_test/s_test/cat",
            "train/cat train/dog test/cat",
        ),
        (
            "archive/Training/cat archive/Training/dog archive/Testing/dog",
            "train/cat train/dog test/dog",
        ),
        ("train/cat train/dog valid/cat test/dog", "train/cat train/dog validation/cat test/dog"),
        ("train/cat train/dog dev/cat", "train/cat train/dog validation/cat"),
        ("cat/train cat/test dog/train dog/test", "train/cat train/dog test/cat test/dog"),
        ("pets/cat pets/dog", "train/cat train/dog"),
        ("cat/indoor dog train", "train/cat train/dog train/train"),
    ],
)
def test_layouts(tmp_path, folders, expected):
    source = read(lay_out(tmp_path / "data", folders))
    assert counts(source) == dict.fromkeys(expected.split(), 4)
    assert not source.notes.skipped


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("cat dog train/steam train/diesel", ["cat", "dog", "train"]),
        ("batch1/cat batch1/dog batch2/cat batch2/dog", ["batch1", "batch2"]),
        ("train test", ["test", "train"]),
    ],
)
def test_an_ambiguous_layout_needs_a_choice(tmp_path, folders, classes):
    root = lay_out(tmp_path / "data", folders)
    with pytest.raises(InputError, match="--no-splits"):
        read(root)
    source = read(root, splits=False)
    assert (source.classes, len(source.samples)) == (classes, 4 * len(folders.split()))


def test_what_has_no_class_is_reported(tmp_path):
    root = lay_out(tmp_path / "data", "train/cat train/dog val/cat test/images extra/cat .")
    source = read(root)
    assert counts(source) == {"train/cat": 4, "train/dog": 4, "validation/cat": 4}
    assert "Skipped files outside the classes' folders (12): " in source.describe()


def test_the_account_lists_classes_and_splits(tmp_path):
    source = read(lay_out(tmp_path / "data", "train/cat train/dog test/dog"))
    assert [line.split() for line in source.describe().splitlines()[1:]] == [
        ["class", "train", "test"],
        ["cat", "4", "0"],
        ["dog", "4", "4"],
        ["all", "8", "4"],
    ]


def test_stray_files_are_skipped(pictures):
    for stray in (".DS_Store", "car/._0.PNG", "car/Thumbs.db", ".git/a.png", "__MACOSX/a.png"):
        put(pictures / stray, b"\0")
    put(pictures / "car/notes.txt", b"taken in May")
    data = load(pictures)
    assert data.source.notes.skipped == {
        "files that are not images": [str(pictures / "car/notes.txt")]
    }
    assert data.classes == ["car", "train"]
    assert (len(data.train), len(data.test)) == (18, 2)
    ids = data.source.samples.ids[data.train.rows]
    assert [name.split("/")[0] for name in ids] == [data.classes[y] for y in data.train.y]
    assert torch.equal(data.train.x[:, 2, 0, 0] == 255, data.train.y == 1)


@pytest.mark.parametrize("names", ["{}.json {}.txt", "{}.PNG.json {}_boxes.txt labels/{}.xml"])
def test_annotations_beside_the_images_are_not_samples(pictures, names):
    for file in list(pictures.glob("*/*")):
        for name in names.split():
            put(file.parent / name.format(file.stem), "a box at 1 2 3 4")
    source = read(pictures)
    assert (source.samples.columns[0].kind, len(source.samples)) == ("images", 20)


def test_all_damaged_images_are_named_at_once(pictures):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
    whole = put(pictures / "car/whole.jpg", noise).read_bytes()
    damaged = [put(pictures / f"car/cut{n}.jpg", whole[: n * len(whole) // 5]) for n in range(5)]
    source = read(pictures)
    assert len(source.samples) == 21
    assert all(file.name in source.describe() for file in damaged)


def test_a_class_that_cannot_be_read_stops_the_command(pictures):
    put(pictures / "bus/1.jpg", b"<html>")
    with pytest.raises(InputError, match=r"(?s)no file of bus.*damaged.*1\.jpg"):
        read(pictures)


def test_a_folder_of_an_unknown_format_says_so(tmp_path):
    for name in ("a/1.cr2", "a/2.cr2", "b/1.cr2"):
        put(tmp_path / "raw" / name, b"II*\0" + bytes(100))
    with pytest.raises(InputError, match=r"Its files are \.cr2: 3\. Images can be .*\.heic"):
        read(tmp_path / "raw")


def test_the_held_out_samples_stay_when_files_move(pictures):
    def held_out():
        source = read(pictures)
        return set(source.samples.digests[source.rows("held out")])

    before = held_out()
    for n in range(5):
        (pictures / f"car/{n}.PNG").rename(pictures / f"train/moved{n}.png")
        assert held_out() == before


def test_text_is_fitted_on_the_training_split(posts):
    data = load(posts)
    assert (data.train.x.shape, data.test.x.shape) == ((40, 300), (6, 300))
    assert "onlytrain" in data.encoding["words"]
    assert "onlytest" not in data.encoding["words"]


def test_a_damaged_text_is_named(posts):
    put(posts / "train/food/3", np.random.default_rng(0).bytes(2000))
    assert read(posts).notes.skipped == {
        "files that cannot be read as text": [str(posts / "train/food/3")]
    }


@pytest.mark.parametrize(
    ("source", "files", "classes"),
    [
        ("pictures", ["car/0.PNG", "train/9.PNG"], ["car", "train"]),
        ("posts", ["test/space/0", "test/food/0"], ["space", "food"]),
    ],
)
def test_the_saved_model_classifies_files(
    request, ndsgd, no_plots, tmp_path, source, files, classes
):
    root = request.getfixturevalue(source)
    ndsgd("train --method ce --epochs 10", data=root)
    classifier = Classifier.load(tmp_path / "run")
    assert classifier.predict([root / file for file in files]) == classes
    assert classifier.predict(str(root / files[0])) == classes[:1]
    with pytest.raises(InputError, match=r"(?s)cannot be read.*broken"):
        classifier.predict([root / files[0], put(tmp_path / "broken", bytes(range(256)))])


def test_a_run_folder_among_the_classes_is_refused(ndsgd, pictures):
    with pytest.raises(SystemExit, match="lies in --data"):
        ndsgd("train", out="pictures/runs", data=pictures)
