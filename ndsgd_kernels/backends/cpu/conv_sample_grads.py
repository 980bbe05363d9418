from python_fallback.conv_sample_grads import conv_sample_grads

__all__ = ["conv_sample_grads"]
