from python_fallback.outer_squares import outer_squares

__all__ = ["outer_squares"]
