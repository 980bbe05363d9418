"""`ndsgd audit`: the labels to check, duplicates and outliers, with no training."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from ndsgd_kernels.train import InputError, review, run_folder
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import Source
from ndsgd_kernels.train.dataset import encoded
from ndsgd_kernels.train.encoding.hub import IMAGE_ENCODER
from ndsgd_kernels.train.review.findings import judge_features


def audit(config: Config, source: Source, out: Path, overwrite: bool = False) -> dict[str, Any]:
    """Write suspects.csv, report.html and audit.json into `out`, and return the last."""
    column = source.samples.columns[0]
    # Raw pixels serve for digits and the like, but say little about photos.
    if column.kind == "array" and column.values.shape[3:] == (3,) and config.model is None:
        config = replace(config, model=IMAGE_ENCODER)
    with run_folder.locked(out):
        _check(out, config, overwrite)
        findings = judge_features(data := encoded(source, config))
        # Someone may have begun to edit the old file during the embedding.
        _check(out, config, overwrite)
        run_folder.keep_fixes(out, config)
        groups = review.write(out, findings, source)
        summary = {
            "samples": len(findings.rows),
            **findings.figures(data.train),
            "reason": findings.reason,
            "unjudged": [source.classes[number] for number in findings.unjudged],
            "duplicate_groups": len(groups),
            "conflicting_groups": sum(group.conflicting for group in groups),
            "groups_across_splits": sum(group.leaking for group in groups),
            "outliers": int((findings.outlier_score > 0).sum()),
            "carries_fixes": bool(config.fixes),
            "suspects_checksum": zlib.crc32((out / "suspects.csv").read_bytes()),
        }
        run_folder.write(out / "audit.json", summary)
    return summary


def _check(out: Path, config: Config, overwrite: bool) -> None:
    """An earlier audit may be replaced, but not a run, nor edits that this audit does not carry."""
    suspects, summary = out / "suspects.csv", out / "audit.json"
    if (out / "config.json").exists():
        raise InputError(f"{out} holds a training run: pass another --out")
    if overwrite or not suspects.exists() or (config.fixes and suspects.samefile(config.fixes)):
        return
    written = run_folder.read(summary) if summary.exists() else {}
    is_edited = written.get("suspects_checksum") != zlib.crc32(suspects.read_bytes())
    if is_edited or (written["carries_fixes"] and not config.fixes):
        raise InputError(
            f"{suspects} may hold your fixes: pass it as --fixes to keep them, --overwrite to "
            "discard them, or another --out"
        )
