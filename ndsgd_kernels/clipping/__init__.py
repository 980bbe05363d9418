"""`attach`: per-sample clipping and noise for an unchanged model and training loop."""
