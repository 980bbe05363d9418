"""The ops on torch's own float32 kernels, for accelerators that Triton does not serve.

Unlike the references they keep float64 out of the bulk arithmetic: it is 32 times slower on a T4,
and Apple's GPUs have none. No clipping op reads a value on the host.
"""
