import numpy as np
import pytest

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.text import read_text, text_samples
from ndsgd_kernels.train.encoding import hub
from ndsgd_kernels.train.encoding.words import any_script, encode_words, fit_words
from tests.train.files import put

FRENCH = "Le café était fermé, mais la boulangerie d’à côté restait ouverte toute la journée."
POLISH = "Wczoraj poszedłem do sklepu, żeby kupić chleb i masło."
RUSSIAN = "Вчера я ходил в магазин, чтобы купить хлеб и масло."
CHINESE = "今天天气很好,我们一起去公园散步吧。"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FRENCH, "utf-8-sig"),
        (FRENCH, "utf-16"),
        (FRENCH, "cp1252"),
        (POLISH, "cp1250"),
        (RUSSIAN, "cp1251"),
        (CHINESE, "gb18030"),
        ("plain words " * 20_000 + "café", "utf-8"),
        ("x = ~{a1b2~} +AGE-", "ascii"),
        ("_\bu_\bn_\bderlined", "ascii"),
        ("", "ascii"),
    ],
    ids=range(10),
)
def test_text_as_editors_save_it(tmp_path, text, encoding):
    assert read_text(put(tmp_path / "a.txt", text.encode(encoding))) == text


def test_a_given_encoding_is_obeyed(tmp_path):
    file = put(tmp_path / "a.txt", "ż".encode("cp1250"))
    assert read_text(file, ["cp1250"]) == "ż"
    with pytest.raises(InputError, match=r"a\.txt"):
        read_text(file, ["utf-8"])


def test_decomposed_accents_are_joined():
    assert text_samples(["cafe\u0301"], np.arange(1)).columns[0].values[0] == "caf\xe9"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("I paid a Café", ["paid", "café"]),
        ("यह किताब अच्छी है।", ["यह", "किताब", "अच्छी", "है"]),
        ("新しいPC", ["pc", "新", "し", "い", "新し", "しい"]),
    ],
)
def test_words_in_any_script(text, words):
    assert any_script(text) == words


def test_an_unseen_chinese_sentence_lies_near_its_topic():
    texts = ["今天天气很好", "明天天气会下雨", "股票市场大跌", "股票价格上涨"]
    encoding = fit_words(texts, "any_script")
    similarity = (
        encode_words(["天气真冷", "我买了股票"], encoding) @ encode_words(texts, encoding).T
    )
    assert (similarity.argmax(1) // 2).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "encoder"),
    [
        ("The printer is out of paper and I cannot fix it", hub.ENGLISH_ENCODER),
        ("De printer is in de war en we hebben geen papier", hub.MULTILINGUAL_ENCODER),
        (POLISH, hub.MULTILINGUAL_ENCODER),
        ("the " + CHINESE, hub.MULTILINGUAL_ENCODER),
    ],
)
def test_only_english_gets_the_english_encoder(text, encoder):
    assert hub.default_text_encoder([text]) == encoder
