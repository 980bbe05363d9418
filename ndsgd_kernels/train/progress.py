"""Progress bars that stay quiet in a log file and on all ranks but the first."""

import sys
from typing import Any

from tqdm import tqdm

from ndsgd_kernels.train.launch import World


def progress_bar(*iterable: Any, **options: Any) -> tqdm:
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(*iterable, mininterval=interval, disable=World.current().rank > 0, **options)
