import numpy as np
import pytest
import torch
from PIL import Image

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.classifier import Classifier
from ndsgd_kernels.train.data.folders import read_folders
from ndsgd_kernels.train.data.images import read_images
from ndsgd_kernels.train.data.text import read_text

WORDS = {"food": "café bread cheese apple soup", "space": "rocket orbit moon comet star"}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content.save(path) if isinstance(content, Image.Image) else path.write_bytes(content)
    return path


@pytest.fixture
def pictures(tmp_path):
    for name, colour in (("car", "red"), ("train", "blue")):
        for n in range(10):
            put(tmp_path / "pictures" / name / f"{n}.PNG", Image.new("RGB", (6 + n, 8), colour))
    return tmp_path / "pictures"


@pytest.fixture
def posts(tmp_path):
    random = np.random.default_rng(0)
    for split, count in (("train", 20), ("test", 3)):
        for name, words in WORDS.items():
            for n in range(count):
                text = " ".join([*random.choice(words.split(), 8), f"only{split}"])
                put(tmp_path / "posts" / split / name / str(n), text.encode())
    return tmp_path / "posts"


def test_stray_files_are_skipped(pictures):
    for stray in (
        ".DS_Store",
        "car/._0.PNG",
        "car/Thumbs.db",
        ".git/a.png",
        "__MACOSX/a.png",
        "README",
    ):
        put(pictures / stray, b"\0")
    put(pictures / "car/notes.txt", b"taken in May")
    with pytest.warns(UserWarning, match="notes.txt"):
        data = read_folders(pictures, None)
    assert data.classes == ["car", "train"]
    assert (len(data.train), len(data.test)) == (18, 2)
    assert [name.split("/")[0] for name in data.train.ids] == [
        data.classes[y] for y in data.train.y
    ]
    assert torch.equal(data.train.x[:, 2, 0, 0] == 255, data.train.y == 1)


@pytest.mark.parametrize(
    ("suffix", "image", "grey"),
    [
        ("png", Image.new("L", (3, 9), 100), 100),
        ("png", Image.new("1", (4, 4), 1), 255),
        ("png", Image.new("I;16", (4, 4), 100 * 257), 100),
        ("png", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), 255),
        ("gif", Image.new("RGB", (4, 4), (51, 51, 51)).convert("P"), 51),
        ("tif", Image.new("CMYK", (4, 4), (0, 0, 0, 155)), 100),
        ("tif", Image.new("F", (4, 4), 0.2), 51),
    ],
)
def test_every_mode_keeps_its_brightness(tmp_path, suffix, image, grey):
    x = read_images([put(tmp_path / f"a.{suffix}", image)], {"mode": "RGB", "size": [5, 4]})
    assert torch.equal(x, torch.full((1, 3, 4, 5), grey, dtype=torch.uint8))


def test_a_photo_is_turned_upright(tmp_path):
    image = Image.fromarray(np.array([[0, 255]], dtype=np.uint8))
    exif = image.getexif()
    exif[0x0112] = 6
    image.save(tmp_path / "a.png", exif=exif)
    assert read_images([tmp_path / "a.png"], {"mode": "L", "size": [1, 2]}).tolist() == [
        [[[0], [255]]]
    ]


@pytest.mark.parametrize("keep", [0, 45])
def test_a_damaged_image_is_named(pictures, keep):
    put(pictures / "car/3.PNG", (pictures / "car/3.PNG").read_bytes()[:keep])
    with pytest.raises(InputError, match=r"car.3\.PNG"):
        read_folders(pictures, None)


def test_text_is_fitted_on_the_training_split(posts):
    data = read_folders(posts, None)
    assert (data.train.x.shape, data.test.x.shape) == ((40, 300), (6, 300))
    assert "onlytrain" in data.encoding["words"]
    assert "onlytest" not in data.encoding["words"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_as_editors_save_it(tmp_path, encoding):
    text = "Le café était fermé, mais la boulangerie d’à côté restait ouverte toute la journée."
    assert read_text(put(tmp_path / "a.txt", text.encode(encoding))) == text


def test_decomposed_accents_are_joined(tmp_path):
    assert read_text(put(tmp_path / "a.txt", "cafe\u0301".encode())) == "caf\xe9"


def test_a_damaged_text_is_named(posts):
    put(posts / "train/food/3", np.random.default_rng(0).bytes(2000))
    with pytest.raises(InputError, match=r"food.3"):
        read_folders(posts, None)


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
    assert Classifier.load(tmp_path / "run").predict([root / file for file in files]) == classes


def test_a_run_folder_among_the_classes_is_refused(ndsgd, pictures):
    with pytest.raises(SystemExit, match="lies in --data"):
        ndsgd("train", out="pictures/runs", data=pictures)
