from python_fallback.per_sample_norms import per_sample_norms

__all__ = ["per_sample_norms"]
