from python_fallback.affine_sample_grads import affine_sample_grads

__all__ = ["affine_sample_grads"]
