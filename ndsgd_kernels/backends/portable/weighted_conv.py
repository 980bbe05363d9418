from ndsgd_kernels.common.scaled_products import scaled_conv as weighted_conv

__all__ = ["weighted_conv"]
