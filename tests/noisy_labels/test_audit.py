import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsgd_kernels as nk
from ndsgd_kernels.noisy_labels.auditing import whitening
from ndsgd_kernels.noisy_labels.auditing.candidates import AllClasses, Shortlists


def clusters(rows=600, classes=4, width=64, spread=1.0):
    y = torch.arange(rows) % classes
    return torch.randn(classes, width)[y] + spread * torch.randn(rows, width), y


def corrupted(y, rate, kind="symmetric"):
    return nk.corrupt_labels(y, nk.noise_matrix(kind, int(y.max()) + 1, rate))


def f1(flagged, wrong):
    return float(2 * (flagged & wrong).sum() / (flagged.sum() + wrong.sum()))


@pytest.mark.parametrize("classes", [2, 5, 150])
@pytest.mark.parametrize(("kind", "rate"), [("symmetric", 0.1), ("pair", 0.3)])
def test_wrong_labels_are_flagged_counted_and_mended(classes, kind, rate):
    x, y = clusters(max(600, 20 * classes), classes)
    labels = corrupted(y, rate, kind)
    report = nk.audit(x, labels)
    assert f1(report.wrong, labels != y) > 0.97
    assert report.noise_rate == pytest.approx(rate, abs=0.02)
    assert (report.suggested == y).float().mean() > 0.98
    assert torch.equal(report.suggested != labels, report.wrong)


def test_overlapping_classes_are_not_taken_for_noise():
    x = torch.randn(3000, 6)
    labels = torch.multinomial((2.5 * x[:, :5]).softmax(1), 1)[:, 0]
    assert (x[:, :5].argmax(1) != labels).float().mean() > 0.25
    report = nk.audit(x, labels)
    assert report.noise_rate < 0.03
    assert report.wrong.float().mean() < 0.005


def test_the_gap_around_a_classifiers_errors_is_not_taken_for_noise():
    logits = 6 * torch.randn(3000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert (logits.argmax(1) != labels).float().mean() > 0.1
    assert nk.audit((2 * logits).softmax(1), labels).wrong.float().mean() < 0.01


def test_errors_that_depend_on_the_input():
    x, y = clusters(1500, spread=1.5)
    labels = y.where(torch.rand(1500) > 0.6 * x[:, 0].sub(x[:, 0].mean()).sigmoid(), (y + 1) % 4)
    report = nk.audit(x, labels)
    assert f1(report.wrong, labels != y) > 0.95
    assert report.noise_rate == pytest.approx(float((labels != y).float().mean()), abs=0.03)


@pytest.mark.parametrize("shares", [[1, 1], [19, 1], [1] * 10, [1] * 50])
def test_features_that_say_nothing_flag_nothing(shares):
    labels = torch.multinomial(torch.tensor(shares).float(), 800, replacement=True)
    report = nk.audit(torch.randn(800, 64), labels)
    assert (report.noise_rate, report.wrong.any()) == (None, False)
    assert report.reason in repr(report)


def test_rare_classes_keep_their_labels():
    y = torch.cat([torch.arange(900) % 3, torch.tensor([3] * 6 + [4] * 3 + [5])])
    x = torch.randn(6, 64)[y] + 0.7 * torch.randn(len(y), 64)
    labels = torch.cat([corrupted(y[:900], 0.2), y[900:]])
    report = nk.audit(x, labels)
    assert not report.wrong[900:].any()
    assert f1(report.wrong, labels != y) > 0.98
    assert report.unjudged == [5]


def test_a_class_that_the_features_cannot_see_is_named_and_left_alone():
    x, y = clusters()
    labels = y.where(torch.rand(600) > 0.1, 4)
    report = nk.audit(x, labels)
    assert (report.unjudged, report.wrong.any()) == ([4], False)


def test_probabilities_count_as_far_as_they_help():
    x, y = clusters()
    labels = corrupted(y, 0.2)
    good = (4 * F.one_hot(y) + torch.randn(600, 4)).softmax(1)
    for features, probabilities in (torch.randn(600, 64), good), (x, good[torch.randperm(600)]):
        assert f1(nk.audit(features, labels, probabilities=probabilities).wrong, labels != y) > 0.9


def test_copies_do_not_vouch_for_each_other():
    x, y = clusters(300)
    labels = corrupted(y, 0.2)
    report = nk.audit(x.repeat(3, 1) + 0.01 * torch.randn(900, 64), labels.repeat(3))
    assert f1(report.wrong, (labels != y).repeat(3)) > 0.97
    assert torch.equal(report.duplicate_group, torch.arange(300).repeat(3))


def test_duplicates_conflicts_test_rows_and_outliers():
    x, y = clusters(spread=0.5)
    x[4], x[8], x[6] = x[0], x[0] + 0.01 * torch.randn(64), 3 * x[1]
    x[20] = torch.randn(64)
    test = torch.cat([clusters(5)[0], x[30:31] + 0.01])
    report = nk.audit(x, y, test_features=test)
    assert report.duplicates.nonzero()[:, 0].tolist() == [0, 1, 4, 6, 8]
    assert report.duplicate_group[:9].tolist() == [0, 1, -1, -1, 0, -1, 1, -1, 0]
    assert report.conflicting.nonzero()[:, 0].tolist() == [1, 6]
    assert (report.test_duplicate >= 0).nonzero().tolist() == [[30]]
    assert report.test_duplicate[30] == 5
    assert (report.outlier_score.argmax(), report.outliers[20]) == (20, True)
    assert report.outliers.float().mean() < 0.02


def test_chance_neighbours_in_few_dimensions_are_no_duplicates():
    assert nk.audit(*clusters(1000, width=2)).duplicates.sum() <= 2


def test_pandas_with_strings_gaps_and_columns_in_their_own_units():
    x, y = clusters(width=8, spread=0.3)
    names = np.array(["cat", "dog", "eel", "fox"])
    features = pd.DataFrame(x.numpy(), index=range(1000, 1600))
    features["salary"] = 1e5 * np.random.default_rng(0).random(600)
    labels = pd.Series(names[y], index=features.index)
    labels.iloc[[0, 4, 8]], labels.iloc[1] = "dog", None
    before = labels.copy()
    report = nk.audit(features, labels, confirmed=np.arange(600) == 8)
    assert isinstance(report.wrong, np.ndarray)
    assert report.confusions == [("dog", "cat", 2)]
    frame = report.to_frame()
    assert frame.index[frame.wrong].tolist() == [1000, 1004]
    assert frame.suggested[[1000, 1001, 1008]].tolist() == ["cat", "dog", "dog"]
    assert labels.equals(before)


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y.tolist(),
        lambda y: (10 * y - 1).numpy().astype("int8"),
        lambda y: y.numpy().astype("uint16"),
        lambda y: y.float()[:, None],
        lambda y: [f"class {c}" for c in y.tolist()],
        lambda y: pd.Categorical(y.numpy()),
        lambda y: pd.Series(y.numpy(), dtype="Int64"),
    ],
)
def test_every_kind_of_class_labels_gives_the_same_flags(convert):
    x, y = clusters(100)
    y[0] = 1
    assert nk.audit(x.bfloat16(), convert(y)).wrong.nonzero().tolist() == [[0]]


def test_tags_as_a_matrix_or_as_lists():
    tags = torch.rand(800, 3) < 0.3
    x = (tags.float() - 0.5) @ torch.randn(3, 64) * 2 + 0.7 * torch.randn(800, 64)
    flips = torch.rand(800, 3) < 0.04
    labels = torch.cat([tags ^ flips, torch.rand(800, 1) < 0.3], 1)
    report = nk.audit(x, labels)
    assert f1(report.wrong, flips.any(1)) > 0.95
    assert (report.suggested[:, :3] == tags).float().mean() > 0.995
    assert report.unjudged == [3]
    lists = [["abcd"[tag] for tag in row.nonzero()] for row in labels]
    frame = nk.audit(x, lists).to_frame()
    assert (frame.given.tolist(), frame.wrong.tolist()) == (lists, report.wrong.tolist())


def test_regression_targets():
    x = torch.randn(1500, 4)
    clean = 1000 + 50 * (x[:, 0] + x[:, 1].abs() + 0.1 * torch.randn(1500))
    assert nk.audit(x, clean).wrong.float().mean() < 0.005
    labels = clean.clone()
    labels[:15] *= 100
    labels[15:150] = clean[-135:]
    report = nk.audit(x, labels)
    assert (report.task, report.noise_rate) == ("regression", pytest.approx(0.1, abs=0.03))
    assert report.wrong[(labels - clean).abs() > 75].float().mean() > 0.95
    assert report.wrong[150:].float().mean() < 0.01
    assert (report.suggested - clean)[report.wrong].abs().median() < 10
    assert nk.audit(torch.randn(1500, 4), clean).noise_rate is None


def test_very_wide_features_leave_the_generator_alone(monkeypatch):
    monkeypatch.setattr(whitening, "MOST_AXES", 32)
    x, y = clusters()
    labels, state = corrupted(y, 0.2), torch.get_rng_state()
    assert f1(nk.audit(x, labels).wrong, labels != y) > 0.97
    assert torch.equal(torch.get_rng_state(), state)


def test_shortlists_sum_as_the_dense_products_do():
    neighbours, weights, points = torch.randint(50, (50, 6)), torch.rand(50, 6), torch.randn(50, 3)
    labels, proposals = torch.randint(-1, 12, (50,)), torch.randint(-1, 12, (50, 10))
    short = Shortlists(12, neighbours, labels, proposals, torch.rand(50, 10))
    dense, classes = AllClasses(13, neighbours), short.classes.expand(2, -1, -1)
    beliefs = torch.rand(classes.shape) * (classes < 12)
    spread = torch.zeros(2, 13, 50).scatter_add_(1, classes, beliefs)
    directions = F.pad(torch.randn(2, 12, 3), (0, 0, 0, 1))
    for ours, truth in (
        (short.votes(beliefs, weights), dense.votes(spread, weights).gather(1, classes)),
        (short.totals(beliefs), dense.totals(spread)[:, :12]),
        (short.class_sums(beliefs, points), dense.class_sums(spread, points)[:, :12]),
        (
            short.products(directions[:, :12], points),
            dense.products(directions, points).gather(1, classes),
        ),
    ):
        torch.testing.assert_close(ours, truth)


@settings(max_examples=40, deadline=None)
@given(
    rows=st.sampled_from([2, 9, 12, 90]),
    width=st.sampled_from([1, 3, 50]),
    classes=st.sampled_from([1, 2, 5, 40]),
    scale=st.sampled_from([0.0, 1e-20, 1.0, 1e15]),
    levels=st.sampled_from([1, 1000]),
    kind=st.sampled_from(["classes", "tags", "quantities"]),
)
def test_any_input_gives_a_consistent_report(rows, width, classes, scale, levels, kind):
    y = torch.arange(rows) % classes
    x = scale * (levels * (torch.randn(rows, width) + y[:, None])).round()
    labels = {"classes": y, "tags": torch.stack([y == 0, y > 1], 1), "quantities": y + 0.5}[kind]
    report = nk.audit(x, labels)
    assert ((report.score >= 0) & (report.score <= 1)).all()
    assert torch.equal(report.wrong, report.score > 0.5)
    assert (report.noise_rate is None) == (report.reason is not None)
    assert report.outlier_score.isfinite().all()
    assert len(report.to_frame()) == rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": torch.zeros(19, 3)}, "features has 19 rows, but labels has 20"),
        ({"features": torch.ones(20, 3).cumsum(0).sub(3).reciprocal()}, "first in row 2"),
        ({"features": pd.DataFrame({"a": ["x"] * 20})}, "must hold numbers"),
        ({"labels": ["a", 1] * 10}, "all strings or all numbers"),
        ({"labels": torch.rand(20, 2)}, "only 0 and 1"),
        ({"labels": pd.Series([0, 1] * 10)[::-1]}, "different orders"),
        ({"probabilities": torch.rand(20, 3)}, "must have 2 columns"),
        ({"probabilities": torch.randn(20, 2)}, "softmax"),
        ({"test_features": torch.zeros(4, 2)}, "must have 3 columns"),
        ({"confirmed": [3, 4]}, "True or False for each"),
        ({"task": "ranking"}, "task must be"),
        ({"metric": "manhattan"}, "metric must be"),
        ({"k": 0}, "k must be"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nk.audit(**{"features": pd.DataFrame(np.eye(20, 3)), "labels": [0, 1] * 10} | change)
