from python_fallback.weighted_sum import weighted_sum

__all__ = ["weighted_sum"]
