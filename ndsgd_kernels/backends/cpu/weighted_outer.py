from python_fallback.weighted_outer import weighted_outer

__all__ = ["weighted_outer"]
