"""The exact search as a scikit-learn transformer."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ndsgd_kernels.index import Index
from ndsgd_kernels.ops.knn import knn
from ndsgd_kernels.ops.search import Metric

Mode = Literal["distance", "connectivity"]

METRICS: dict[str, Metric] = {
    **dict.fromkeys(("minkowski", "euclidean", "l2", "sqeuclidean"), "euclidean"),
    "cosine": "cosine",
}
FLOATS = [np.float64, np.float32, np.float16]


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turns dense rows, [N, D], into a sparse graph of their nearest fitted rows, [N, M].

    It gives what `sklearn.neighbors.KNeighborsTransformer` gives, for estimators that take
    `metric="precomputed"`.

    Args:
        mode: "distance", or "connectivity" for ones. A fitted row is its own neighbour, and
            "distance" returns one more than `n_neighbors` to make up for that.
        n_neighbors: The number of neighbours.
        metric: "euclidean" (also named "minkowski" or "l2"), "sqeuclidean" or "cosine".
        n_jobs: Not used: the search runs on the threads of `torch.set_num_threads`.
    """

    def __init__(
        self,
        *,
        mode: Mode = "distance",
        n_neighbors: int = 5,
        metric: str = "minkowski",
        n_jobs: int | None = None,
    ) -> None:
        self.mode, self.n_neighbors, self.metric, self.n_jobs = mode, n_neighbors, metric, n_jobs

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Index the rows of `X`, [M, D]."""
        _check_mode(self.mode)
        _check_count(self.n_neighbors)
        if self.metric not in METRICS:
            raise ValueError(f"metric must be one of {tuple(METRICS)}, got {self.metric!r}")
        rows = validate_data(self, X, dtype=FLOATS)
        self.effective_metric_ = "euclidean" if self.metric in ("minkowski", "l2") else self.metric
        self.n_samples_fit_ = self._n_features_out = len(rows)
        # To scikit-learn a zero row is at a cosine distance of 1 from every row. A feature of their
        # own puts such rows at right angles to all queries.
        self._is_zero = ~rows.any(1) & (self.metric == "cosine")
        if self._is_zero.any():
            rows = np.column_stack([rows, self._is_zero])
        self._index = Index(rows, METRICS[self.metric])
        return self

    def transform(self, X: ArrayLike) -> Any:
        """The graph of the rows of `X`, [N, D], as a CSR matrix, [N, M]."""
        check_is_fitted(self)
        return self.kneighbors_graph(X, self._graph_neighbours(), self.mode)

    def fit_transform(self, X: ArrayLike, y: None = None) -> Any:
        """`fit` and `transform` in about half the time, as each pair is scored once."""
        self.fit(X)
        return self._graph(*self._among_fitted(self._graph_neighbours(), True), self.mode)

    def kneighbors(
        self,
        X: ArrayLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
    ) -> Any:
        """Distances and indices, [N, n_neighbors], or the indices alone. Without `X`, those of each
        fitted row among the others."""
        check_is_fitted(self)
        k = _check_count(self.n_neighbors if n_neighbors is None else n_neighbors)
        found = self._among_fitted(k, False) if X is None else self._among_queries(X, k)
        return found if return_distance else found[1]

    def kneighbors_graph(
        self,
        X: ArrayLike | None = None,
        n_neighbors: int | None = None,
        mode: Mode = "connectivity",
    ) -> Any:
        """`kneighbors` as a CSR matrix, [N, M]."""
        _check_mode(mode)
        distances, indices = self.kneighbors(X, n_neighbors)
        return self._graph(distances, indices, mode)

    def _graph_neighbours(self) -> int:
        return self.n_neighbors + (self.mode == "distance")

    def _among_queries(self, X: ArrayLike, k: int) -> tuple[np.ndarray, np.ndarray]:
        rows = validate_data(self, X, dtype=FLOATS, reset=False)
        self._check_enough(k, self.n_samples_fit_)
        if self._is_zero.any():
            rows = np.pad(rows, ((0, 0), (0, 1)))
        distances, indices = self._index.search(rows, k)
        zero = indices[:, 0] < 0
        distances[zero], indices[zero] = 1, np.arange(k)
        return self._in_metric(distances), indices

    def _among_fitted(self, k: int, include_self: bool) -> tuple[np.ndarray, np.ndarray]:
        self._check_enough(k, self.n_samples_fit_ - (not include_self))
        rows, metric = self._index.reference.numpy(), self._index.metric
        distances, indices = knn(rows, k, metric=metric, include_self=include_self)
        distances[self._is_zero] = 1
        return self._in_metric(distances), indices

    def _check_enough(self, k: int, rows: int) -> None:
        if k > rows:
            raise ValueError(
                f"{k} neighbours are needed, but n_samples = {self.n_samples_fit_} were fitted"
            )

    def _in_metric(self, distances: np.ndarray) -> np.ndarray:
        return distances.astype(np.float64) ** (2 if self.effective_metric_ == "sqeuclidean" else 1)

    def _graph(self, distances: np.ndarray, indices: np.ndarray, mode: Mode) -> Any:
        values = distances.ravel() if mode == "distance" else np.ones(indices.size)
        offsets = np.arange(0, indices.size + 1, indices.shape[1])
        # The constructor of matrices also narrows the indices to 32 bits, as estimators require.
        graph = sparse.csr_matrix(
            (values, indices.ravel(), offsets), (len(indices), self.n_samples_fit_)
        )
        return (
            sparse.csr_array(graph) if get_config().get("sparse_interface") == "sparray" else graph
        )


def _check_mode(mode: str) -> None:
    if mode not in ("distance", "connectivity"):
        raise ValueError(f"mode must be 'distance' or 'connectivity', got {mode!r}")


def _check_count(n_neighbors: int) -> int:
    if not isinstance(n_neighbors, (int, np.integer)) or n_neighbors < 1:
        raise ValueError(f"n_neighbors must be a positive integer, got {n_neighbors!r}")
    return n_neighbors
