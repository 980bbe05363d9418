"""Encoders with random weights, saved to a folder as the hub would hold them."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from ndsgd_kernels.train import InputError, run_folder
from ndsgd_kernels.train.classifier import Classifier
from ndsgd_kernels.train.encoding import hub, networks
from tests.train.conftest import WORDS
from tests.train.files import load, put
from tests.train.test_run import interrupt

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
SQUARE = {"height": 8, "width": 8}


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A classifier's checkpoint, which has no pooler."""
    folder = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.2, **SMALL)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size=SQUARE, image_mean=[0.4, 0.5, 0.6]).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] " + " ".join(WORDS.values())
    vocabulary = {word: number for number, word in enumerate(words.split())}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), max_position_embeddings=18, **SMALL
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary, strip_accents=False).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def _float32(monkeypatch):
    monkeypatch.setattr(networks, "is_bfloat16_fast", lambda _: False)


def test_image_features_are_the_models_own(pictures, vit):
    data = load(pictures, model=vit)
    images = [Image.open(pictures / name) for name in data.source.samples.ids[data.train.rows]]
    inputs = transformers.AutoImageProcessor.from_pretrained(vit)(images, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(vit)(**inputs).last_hidden_state[:, 0]
    torch.testing.assert_close(data.train.x, expected, atol=1e-4, rtol=0)


def test_text_features_do_not_depend_on_padding(posts, bert):
    data = load(posts, model=bert)
    model = transformers.AutoModel.from_pretrained(bert)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    for place in (0, 19, 25):
        text = data.source.samples.columns[0].values[data.train.rows[place]]
        tokens = tokenizer(text, truncation=True, max_length=16, return_tensors="pt")
        expected = model(**tokens).last_hidden_state[0].mean(0)
        torch.testing.assert_close(data.train.x[place], expected, atol=1e-4, rtol=0)


def test_bfloat16_gives_nearly_the_same_features(pictures, vit, monkeypatch, tmp_path):
    exact = load(pictures, model=vit).train.x
    monkeypatch.setenv("NDSGD_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(networks, "is_bfloat16_fast", lambda _: True)
    assert 0 < (load(pictures, model=vit).train.x - exact).norm() < 0.03 * exact.norm()


def test_arrays_are_embedded_like_files(pictures, vit, tmp_path):
    x = np.array([[255, 0, 0], [0, 0, 255]], np.uint8).repeat(10, 0)[:, None, None].repeat(5, 1)
    np.savez(tmp_path / "a.npz", x=x.repeat(5, 2), y=np.arange(20) // 10)
    features = [load(path, model=vit).train.x[[0, -1]] for path in (pictures, tmp_path / "a.npz")]
    torch.testing.assert_close(*features)


def test_a_kill_or_a_rerun_repeats_no_work(pictures, vit, monkeypatch):
    embedded, forward = [], networks.Encoder.forward

    def counted(encoder, x):
        if len(embedded) == 1:
            embedded.append(0)
            raise KeyboardInterrupt
        embedded.append(len(x))
        return forward(encoder, x)

    monkeypatch.setattr(networks.Encoder, "forward", counted)
    with pytest.raises(KeyboardInterrupt):
        load(pictures, model=vit)
    load(pictures, model=vit)
    (pictures / "car/0.PNG").rename(pictures / "train/moved.png")
    load(pictures, model=vit)
    assert embedded == [8, 0, 8, 4]
    put(pictures / "car/1.PNG", Image.new("RGB", (7, 8), "green"))
    load(pictures, model=vit)
    assert embedded[4:] == [1]


def test_a_cache_that_fails_only_costs_time(posts, bert, tmp_path):
    put(tmp_path / "cache", "a file in the folder's place")
    with pytest.warns(UserWarning, match="without the cache"):
        assert load(posts, model=bert).train.x.shape == (40, 16)


def test_folders_get_an_encoder_unless_pixels_are_asked_for(pictures, vit, monkeypatch):
    monkeypatch.setattr(hub, "IMAGE_ENCODER", vit)
    assert load(pictures, model=None).train.x.shape == (18, 16)
    assert load(pictures, model=None, image_size=5).train.x.shape == (18, 3, 5, 5)


def test_offline_the_error_names_the_ways_out(pictures):
    with pytest.raises(InputError, match=r"(?s)dinov2-small.*connect once.*folder.*cnn"):
        load(pictures, model=None)


def test_unsuitable_encoders_are_refused(pictures, vit, bert, tmp_path):
    with pytest.raises(InputError, match="takes text, and the data holds images"):
        load(pictures, model=bert)
    pickled = shutil.copytree(vit, tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"model\.safetensors"):
        load(pictures, model=str(pickled))
    shutil.copy(f"{bert}/model.safetensors", pickled)
    with pytest.raises(InputError, match="pickled"):
        load(pictures, model=str(pickled))


def test_a_model_finds_its_moved_encoder_and_no_other(ndsgd, no_plots, posts, bert, vit, tmp_path):
    own = shutil.copytree(bert, tmp_path / "own")
    ndsgd(f"train --model {own} --method ce --lr 0.05 --epochs 10", data=posts)
    shutil.rmtree(own)
    texts = ["bread cheese soup apple", "moon star comet rocket"]
    assert Classifier.load(tmp_path / "run", bert).predict(texts=texts) == ["food", "space"]
    with pytest.raises(InputError, match="not the encoder"):
        Classifier.load(tmp_path / "run", vit)


@pytest.mark.parametrize(
    ("source", "encoder", "options"),
    [("pictures", "vit", "--method ndsgd --augment"), ("posts", "bert", "--method auto")],
)
def test_fine_tuning_resumes_and_ships(
    request, ndsgd, no_plots, tmp_path, source, encoder, options
):
    root, folder = request.getfixturevalue(source), request.getfixturevalue(encoder)
    line = f"train --model {folder} --fine-tune --batch-size 8 {options}"
    assert ndsgd(line, "whole", root)["final_test_accuracy"] == 1
    interrupt(ndsgd, line, 1, data=root)
    ndsgd(f"{line} --resume", data=root)
    whole, resumed = (run_folder.read(tmp_path / f"{run}/model.pt") for run in ("whole", "run"))
    torch.testing.assert_close(resumed["weights"], whole["weights"], rtol=0, atol=0)
    classifier = Classifier.load(tmp_path / "run")
    tuned = classifier.model[0].model.embeddings.state_dict()
    start = transformers.AutoModel.from_pretrained(folder).embeddings.state_dict()
    assert any(not torch.equal(tuned[name], start[name]) for name in start)
    files = sorted(file for file in root.rglob("*") if file.is_file())
    assert classifier.predict(files) == [file.parent.name for file in files]
