"""Carries a progress callback to the backends, since an op's schema cannot hold one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Progress = Callable[[float], object]

_callback: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def reporting_to(progress: Progress) -> Iterator[None]:
    if not callable(progress):
        raise TypeError(f"progress must be a function of the share done, got {progress!r}")
    token = _callback.set(progress)
    try:
        yield
    finally:
        _callback.reset(token)
    progress(1.0)


def report(share: float) -> None:
    """Tell the caller, if it asked, what share of the search is done."""
    if (progress := _callback.get()) is not None:
        progress(share)
