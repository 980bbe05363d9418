class ClippingError(RuntimeError):
    """A step that cannot be clipped correctly. The message names the cause and the way out."""
