"""Benchmarks, the tile sweep and the one-command check, for a machine with a GPU."""
