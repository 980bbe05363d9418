from python_fallback.conv_squares import conv_squares

__all__ = ["conv_squares"]
