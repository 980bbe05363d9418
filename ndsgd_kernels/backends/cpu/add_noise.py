from python_fallback.add_noise import add_noise

__all__ = ["add_noise"]
