from python_fallback.sample_squares import sample_squares

__all__ = ["sample_squares"]
