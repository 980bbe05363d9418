class ClippingError(RuntimeError):
    """A step that cannot be clipped correctly. The message names the cause and the way out."""


def outside_forward(name: str) -> ClippingError:
    return ClippingError(
        f"{name} met data outside a call of the attached model, so its samples are unknown. Call "
        "the model itself, or call clipper.declare_batch(x) before this backward"
    )


def no_samples(name: str, batch: int | None) -> ClippingError:
    samples = "sample" if batch is None else f"of the {batch} samples"
    return ClippingError(
        f"cannot tell which part of the gradient of {name} is due to which {samples}. "
        "Compute the loss from an output that has one row per sample; or, if the batch is not "
        "axis 0 of the first input, pass batch_dim or call clipper.declare_batch; or list the "
        "parameter in exclude"
    )
