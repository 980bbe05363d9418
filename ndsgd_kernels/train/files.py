"""Reading and writing that names the file at fault, and leaves no file half written."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ndsgd_kernels.train import InputError


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    """Name the file in whatever its parser raises; damaged files raise nearly anything."""
    try:
        yield
    except (InputError, ModuleNotFoundError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {name}: {str(error) or type(error).__name__}") from error


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes `path`'s place once it is wholly on the disk."""
    # Gathered in memory, because torch.save turns a full disk into an error that hides the cause.
    content = io.BytesIO()
    yield content
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
