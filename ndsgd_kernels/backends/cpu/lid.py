from python_fallback.lid import lid, lid_backward

__all__ = ["lid", "lid_backward"]
