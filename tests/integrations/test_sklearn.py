import numpy as np
import pytest

import ndsgd_kernels as nk

pytest.importorskip("sklearn")
from sklearn import cluster, manifold, neighbors
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from ndsgd_kernels.integrations.sklearn import KNeighborsTransformer

X = np.random.default_rng(0).normal(size=(90, 6)) + 3 * (np.arange(90) % 3)[:, None]


def assert_same_graph(ours, theirs):
    assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
    np.testing.assert_array_equal(ours.indptr, theirs.indptr)
    np.testing.assert_array_equal(ours.indices, theirs.indices)
    np.testing.assert_allclose(ours.data, theirs.data, atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_the_estimator_checks():
    check_estimator(KNeighborsTransformer())


@pytest.mark.parametrize("metric", ["minkowski", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_it_equals_theirs(metric, mode):
    kinds = KNeighborsTransformer, neighbors.KNeighborsTransformer
    both = [kind(mode=mode, metric=metric, n_neighbors=4) for kind in kinds]
    assert_same_graph(*(each.fit_transform(X[:70]) for each in both))
    assert_same_graph(*(each.transform(X[60:]) for each in both))
    assert_same_graph(*(each.kneighbors_graph(mode=mode) for each in both))
    np.testing.assert_array_equal(*(each.get_feature_names_out() for each in both))


def test_a_zero_row_is_at_a_cosine_distance_of_one():
    x = np.array([[1.0, 0], [0, 0], [-1, 0.1], [0, 0], [1, 1]])
    kinds = KNeighborsTransformer, neighbors.KNeighborsTransformer
    both = [kind(metric="cosine", n_neighbors=3).fit(x) for kind in kinds]
    for queries in (None, x.copy()):
        np.testing.assert_allclose(*(each.kneighbors(queries)[0] for each in both), atol=1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda: cluster.DBSCAN(eps=2.2, min_samples=4, metric="precomputed"),
        lambda: manifold.Isomap(n_neighbors=35, metric="precomputed", eigen_solver="dense"),
        lambda: manifold.TSNE(
            perplexity=5, metric="precomputed", init="random", max_iter=250, random_state=0
        ),
    ],
    ids=["DBSCAN", "Isomap", "TSNE"],
)
def test_estimators_take_its_graph(make):
    results = []
    for kind in (KNeighborsTransformer, neighbors.KNeighborsTransformer):
        model = make_pipeline(kind(n_neighbors=40), make()).fit(X)[-1]
        results.append(model.labels_ if hasattr(model, "labels_") else model.embedding_)
    np.testing.assert_allclose(*results, atol=1e-6)


def test_umaps_own_neighbours_are_those_with_include_self():
    # UMAP takes each row's first neighbour to be the row itself, as scikit-learn returns it.
    expected = neighbors.NearestNeighbors(n_neighbors=15).fit(X).kneighbors(X)
    np.testing.assert_allclose(nk.knn(X, 15, include_self=True), expected, atol=1e-6)
