"""What is said when the C++ extension cannot be used."""

import importlib.util

from ndsgd_kernels.backends import cpu


def test_a_failed_import_reports_its_cause(monkeypatch):
    def load(name):
        raise ImportError("version `GLIBCXX_3.4.30' not found")

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(cpu, "_load", load)
    assert "failed to load: version `GLIBCXX_3.4.30' not found" in cpu.obstacle.__wrapped__()


def test_a_missing_extension_is_told_apart(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "was not built" in cpu.obstacle.__wrapped__()
