import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.splits import hold_out
from tests.train.files import read

RANDOM = np.random.default_rng(0)


@pytest.fixture
def labelled(tmp_path):
    def load(y, **options):
        np.savez(tmp_path / "a.npz", x=np.arange(len(y)), y=y)
        return read(tmp_path / "a.npz", **options)

    return load


@pytest.mark.parametrize(
    ("labels", "options", "classes", "kept"),
    [
        ([-1, 0, 1, 2], {}, "0 1 2", 3),
        ([-100, 0, 1], {}, "0 1", 2),
        ([np.nan, 0, 1], {}, "0 1", 2),
        ([-1, 1], {}, "-1 1", 2),
        ([-2, -1, 0, 1], {}, "-2 -1 0 1", 4),
        ([-1, 0, 1], {"exact_labels": True}, "-1 0 1", 3),
        ([-1, 0, 1], {"unlabelled": ["-1"]}, "0 1", 2),
        (["nan", "", "N/A", "NA", "-1", "cat", "None"], {}, "None cat", 2),
        (["NA", "EU"], {}, "EU NA", 2),
        (["Cat", "cat", "cat ", "dog"], {}, "cat dog", 4),
        (["Cat", "cat"], {"exact_labels": True}, "Cat cat", 2),
        (["A", "a"], {}, "A a", 2),
    ],
)
def test_what_is_a_class(labelled, labels, options, classes, kept):
    source = labelled(np.tile(labels, 5), **options)
    assert (source.classes, len(source.samples)) == (classes.split(), 5 * kept)
    assert len(source.notes.skipped["samples without a label"]) == 5 * (len(labels) - kept)


def test_minus_one_beside_two_classes_needs_a_choice(labelled):
    with pytest.raises(InputError, match=r"--exact-labels.*--unlabelled -1"):
        labelled(np.tile([-1, 0, 1], 5))


@pytest.mark.parametrize(
    "y",
    [
        RANDOM.integers(18, 90, 2000),
        RANDOM.integers(0, 100, 200),
        RANDOM.lognormal(12, 0.5, 300).round(-3),
        RANDOM.normal(20, 6, 5000).round().clip(0, 40),
    ],
    ids=["ages", "few scores", "prices", "a bell from 0"],
)
def test_measurements_are_not_taken_for_classes(labelled, y):
    with pytest.raises(InputError, match="look like measurements"):
        labelled(y)
    assert len(labelled(y, exact_labels=True).classes) == len(set(y))


@pytest.mark.parametrize(
    "y",
    [
        np.arange(3000) % 1000,
        np.arange(1, 51).repeat(500 // np.arange(1, 51)),
        np.arange(600) % 30 * 100 + 1000,
        np.delete(np.arange(100), [17, 40]).repeat(4),
    ],
    ids=["many", "a long tail", "codes", "with gaps"],
)
def test_numbered_classes_are_not_taken_for_measurements(labelled, y):
    assert len(labelled(y).classes) == len(set(y))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=6, max_size=80))
def test_holding_out_takes_a_tenth_and_leaves_every_class(samples):
    digests, labels = np.array(samples).T.copy()
    held = hold_out(digests, labels)
    assert len(set(held)) == max(1, round(len(labels) / 10))
    assert set(np.delete(labels, held)) == set(labels)
