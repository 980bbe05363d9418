import math

import pytest
import torch

import ndsgd_kernels as nk

ESTIMATORS = ["hill", "mle", "unbiased", "moments"]


def sphere(dimension, rows=4000, width=30):
    """A curved manifold without a boundary, turned at random in a wider space."""
    points = torch.nn.functional.normalize(torch.randn(rows, dimension + 1))
    return points @ torch.linalg.qr(torch.randn(width, dimension + 1)).Q.T


def swiss_roll(rows=4000):
    angle, height = torch.empty(rows).uniform_(4.7, 14.1), 21 * torch.rand(rows)
    return torch.stack([angle * angle.cos(), height, angle * angle.sin()], 1)


@pytest.mark.parametrize(
    ("make", "dimension"),
    [(lambda: sphere(1), 1), (lambda: sphere(3), 3), (lambda: sphere(6), 6), (swiss_roll, 2)],
)
def test_known_dimensions_are_recovered(make, dimension):
    x = make()
    assert nk.intrinsic_dimension(x) == pytest.approx(dimension, rel=0.06)
    unbiased = nk.intrinsic_dimension(x, estimator="unbiased", pooling="arithmetic")
    assert unbiased == pytest.approx(dimension, rel=0.06)
    assert nk.intrinsic_dimension(x, 50, estimator="moments") == pytest.approx(dimension, rel=0.1)
    assert nk.two_nn(x) == pytest.approx(dimension, rel=0.06)


def test_cosine_gives_the_dimension_of_the_directions():
    x = sphere(3) * torch.rand(4000, 1).add(0.1)
    assert nk.intrinsic_dimension(x, metric="cosine") == pytest.approx(3, rel=0.06)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_agreement_with_scikit_dimension(dtype):
    estimators = pytest.importorskip("skdim").id
    x = torch.randn(403, 7).tanh().to(dtype)
    data = x.double().numpy()

    def agree(ours, theirs):
        rtol = 1e-5 if dtype == torch.float32 else 1e-9
        torch.testing.assert_close(ours.double(), torch.as_tensor(theirs), rtol=rtol, atol=0)

    mle = estimators.MLE().fit(data)
    agree(nk.local_dimension(x, estimator="mle"), mle.dimension_pw_)
    agree(nk.intrinsic_dimension(x), mle.dimension_)
    unbiased = estimators.MLE(unbiased=True).fit(data, n_neighbors=9, comb="mean")
    agree(
        nk.intrinsic_dimension(x, 9, estimator="unbiased", pooling="arithmetic"),
        unbiased.dimension_,
    )
    moments = estimators.MOM().fit(data, n_neighbors=30)
    agree(nk.local_dimension(x, 30, estimator="moments"), moments.dimension_pw_)
    agree(nk.two_nn(x), estimators.TwoNN().fit(data).dimension_)
    agree(nk.two_nn(x, 0.3), estimators.TwoNN(discard_fraction=0.3).fit(data).dimension_)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("hill", 3 / math.log(8)),
        ("mle", 2 / math.log(8)),
        ("unbiased", 1 / math.log(8)),
        ("moments", 1.4),
    ],
)
def test_neighbours_at_distance_zero_do_not_count(estimator, expected):
    reference = torch.tensor([[0.0], [0], [1], [2], [-4], [9]])
    estimate = nk.local_dimension(reference[:1], 5, reference, estimator=estimator)
    assert estimate.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("pooling", ["arithmetic", "harmonic"])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_rows_without_an_estimate_are_skipped(estimator, pooling):
    clean = torch.randn(30, 4)
    x = torch.cat([clean, torch.full((7, 4), 1e3), torch.full((1, 4), math.nan)]).requires_grad_()
    options = {"estimator": estimator, "pooling": pooling}
    pooled = nk.intrinsic_dimension(x, 5, **options)
    torch.testing.assert_close(pooled, nk.intrinsic_dimension(clean, 5, **options))
    pooled.backward()
    assert x.grad[:30].isfinite().all()
    assert not x.grad[30:].any()
    assert nk.intrinsic_dimension(x[30:], 5, **options).isnan()


def test_two_nn_skips_duplicates_and_non_finite_rows():
    clean = torch.randn(60, 4)
    x = torch.cat([clean, torch.full((2, 4), 1e3), torch.full((1, 4), math.inf)]).requires_grad_()
    torch.testing.assert_close(nk.two_nn(x), nk.two_nn(clean))
    assert torch.autograd.grad(nk.two_nn(x), x)[0].isfinite().all()


@pytest.mark.parametrize(
    "estimate",
    [
        *(
            lambda x, name=name, **o: nk.intrinsic_dimension(x, 4, estimator=name, **o)
            for name in ESTIMATORS
        ),
        nk.two_nn,
    ],
    ids=[*ESTIMATORS, "two_nn"],
)
def test_gradients_and_batch_axes(estimate):
    x = torch.randn(2, 15, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(estimate(x, batched=True), torch.stack([*map(estimate, x)]))
    assert torch.autograd.gradcheck(lambda x: estimate(x, batched=True), x, fast_mode=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nk.local_dimension(x, 3, estimator="pca"), "estimator must be"),
        (lambda x: nk.local_dimension(x, 2, estimator="unbiased"), "k must be at least 3"),
        (lambda x: nk.intrinsic_dimension(x, 3, pooling="median"), "pooling must be"),
        (lambda x: nk.two_nn(x, 0), "discard must be"),
    ],
)
def test_a_mistake_names_its_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(9, 2))
