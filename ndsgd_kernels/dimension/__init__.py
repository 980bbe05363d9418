"""Estimates of intrinsic dimension, and their uses in training, all on the one search."""
