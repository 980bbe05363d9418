from python_fallback.embedding_squares import embedding_squares

__all__ = ["embedding_squares"]
