"""Triton kernels and their launchers. Importing a module here imports Triton."""
