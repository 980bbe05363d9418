"""Results that are slow to compute, kept on disk under a digest of each sample's content."""

import os
import sqlite3
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ndsgd")
    return Path(os.environ.get("NDSGD_CACHE") or usual)


class Cache:
    """SQLite makes it safe against kills and other runs. One that fails only costs time."""

    def __init__(self, name: str) -> None:
        self.path = cache_folder() / f"{name}.sqlite"
        self._failed = False

    def get(self, digests: Iterable[int]) -> dict[int, bytes]:
        return dict(self._run("SELECT * FROM results WHERE digest = ?", ((d,) for d in digests)))

    def put(self, results: Mapping[int, bytes]) -> None:
        self._run("INSERT OR REPLACE INTO results VALUES (?, ?)", results.items())

    def _run(self, statement: str, arguments: Iterable[tuple]) -> list[tuple[int, bytes]]:
        if self._failed:
            return []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as store, store:
                store.execute("CREATE TABLE IF NOT EXISTS results (digest INTEGER PRIMARY KEY, v)")
                return [row for each in arguments for row in store.execute(statement, each)]
        except (OSError, sqlite3.Error) as error:
            self._failed = True
            advice = "NDSGD_CACHE names another folder"
            warnings.warn(
                f"going on without the cache {self.path}: {error}; {advice}", stacklevel=2
            )
            return []
