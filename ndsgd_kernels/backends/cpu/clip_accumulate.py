from python_fallback.clip_accumulate import clip_accumulate

__all__ = ["clip_accumulate"]
