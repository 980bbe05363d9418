"""Every op in plain PyTorch: the truth for tests, and the path of last resort."""
