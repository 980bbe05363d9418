"""The torch ops: checks, schema, fake kernel and autograd, each once for all backends."""
