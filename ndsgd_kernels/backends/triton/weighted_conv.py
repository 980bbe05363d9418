"""cuDNN's weight gradient, so it obeys the TF32 flags as a plain backward does."""

from python_fallback.scaled_products import scaled_conv as weighted_conv

__all__ = ["weighted_conv"]
