from python_fallback.knn import knn, knn_backward

__all__ = ["knn", "knn_backward"]
