"""What each subcommand that reads data does with its options. Each returns its closing words."""

import os
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from ndsgd_kernels.train import InputError, run_folder
from ndsgd_kernels.train.config import (
    FINE_TUNING,
    FIXED_NDSGD,
    MODELS,
    OPTIONS,
    PRESETS,
    TUNED,
    Config,
    flag,
)
from ndsgd_kernels.train.data import Source, read_source
from ndsgd_kernels.train.data.samples import Notes, printable, some
from ndsgd_kernels.train.dataset import encoded
from ndsgd_kernels.train.launch import World

PATHS = ("data", "noise_matrix", "images", "fixes")


def audit(args: Namespace) -> str:
    from ndsgd_kernels.train.audit import audit

    if World.current().size > 1:
        raise InputError("audit runs in one process: start it without torchrun")
    config = _config(args, {})
    summary = audit(config, _read(config, args.out, scored=False), args.out, args.overwrite)
    lines = [_wrong_labels(summary) or f"No label is flagged, because {summary['reason']}"]
    if unjudged := printable(some(summary["unjudged"])):
        lines.append(f"Not judged, since the features do not pick them out: {unjudged}")
    lines += [
        f"Groups of duplicates: {summary['duplicate_groups']:,} "
        f"({summary['conflicting_groups']:,} with different labels, "
        f"{summary['groups_across_splits']:,} across splits)",
        f"Outliers: {summary['outliers']:,}",
        f"Look through {args.out / 'report.html'}, fill in the fix column of "
        f"{args.out / 'suspects.csv'}, and pass that file as --fixes",
    ]
    return "\n".join(lines)


def train(args: Namespace) -> str:
    from ndsgd_kernels.train.plots import scored_split
    from ndsgd_kernels.train.run import train

    world, out = World.current(), args.out
    stored = world.on_first(lambda: run_folder.stored_settings(out)) if args.resume else {}
    config = _config(args, stored)
    if config.fixes and config.fixes == stored.get("fixes") and not Path(config.fixes).exists():
        config = replace(config, fixes=str(out / run_folder.FIXES))
    source = _read(config, out)
    # Embedding may take long, so a folder that will be refused is refused now.
    world.on_first(lambda: run_folder.check_early(out, config, args.resume, args.overwrite))
    summary = train(
        config, encoded(source, config), out, resume=args.resume, overwrite=args.overwrite
    )
    lines = [
        f"{scored_split(summary)} accuracy: {summary['final_test_accuracy']:.2%} "
        f"(best: {summary['best_test_accuracy']:.2%} in epoch {summary['best_epoch']})"
    ]
    if (unflagged := summary.get("unflagged_accuracy")) is not None:
        lines.append(
            f"That counts wrong labels against the model. Without the flagged ones it is "
            f"{unflagged:.0%}, which flatters it"
        )
    if wrong := _wrong_labels(summary):
        lines.append(wrong)
    elif config.method == "auto":
        lines.append("No share of wrong labels could be estimated")
    return "\n".join([*lines, f"The model, report.html and suspects.csv are in {out}"])


def predict(args: Namespace) -> str:
    from ndsgd_kernels.train.classifier import Classifier
    from ndsgd_kernels.train.new_samples import read_new
    from ndsgd_kernels.train.predict import predictions
    from ndsgd_kernels.train.spreadsheet import table_text, write_table

    if args.out and args.out.exists() and not args.overwrite:
        raise InputError(f"{args.out} exists: pass --overwrite to replace it, or another --out")
    classifier, notes = Classifier.load(args.run, args.model), Notes()
    classifier.model.to(World.current().device)
    samples = read_new(
        args.samples or None, args.text, classifier.encoding, notes, args.encoding, args.images
    )
    read = f"Read {len(samples):,} samples to label as {some(classifier.classes)}"
    # The table alone goes to the standard output, so that it can be piped.
    print(*map(printable, [read, *notes.lines()]), sep="\n", file=sys.stderr)
    table = predictions(classifier, samples)
    if args.out is None:
        text = table_text(table).replace("\r\n", "\n").removesuffix("\n")
        return text.encode(errors="backslashreplace").decode()  # A file's name may be no UTF-8.
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_table(args.out, table)
    return f"The labels are in {args.out}"


def compare(args: Namespace) -> str:
    from ndsgd_kernels.train.compare import compare

    config = _config(args, {"method": args.methods[0]} | _inherited(args))
    data = encoded(_read(config, args.out), config)
    return compare(config, data, args.out, args.methods, args.noises, args.seeds, args.overwrite)


def tune(args: Namespace) -> str:
    from ndsgd_kernels.train.tune import default_candidates, tune

    config = _config(args, {"method": "ndsgd"} | FIXED_NDSGD | _inherited(args))
    given = {name: values for name in TUNED if (values := getattr(args, f"try_{name}"))}
    data = encoded(_read(config, args.out), config)
    chosen = tune(config, data, args.out, default_candidates(config) | given, args.overwrite)
    options = " ".join(f"{flag(name)} {value:g}" for name, value in chosen.items())
    return f"Train with: --method {config.method} {options}"


def demo(args: Namespace) -> str:
    from ndsgd_kernels.train.demo import demo

    return demo(args.out, args.overwrite)


def _read(config: Config, out: Path, scored: bool = True) -> Source:
    source = read_source(config, scored)
    first = source.samples.columns[0]
    is_folder_of_files = not first.name and first.kind != "array"
    if is_folder_of_files and out.resolve().is_relative_to(source.path.resolve()):
        raise InputError(f"--out {out} lies in --data, where its files would be read as samples")
    if World.current().rank == 0:
        print(source.describe(), flush=True)
    return source


def _wrong_labels(summary: dict[str, Any]) -> str | None:
    if (rate := summary.get("estimated_noise_rate")) is None:
        return None
    flagged = f"; {summary['flagged']:,} flagged" if "flagged" in summary else ""
    return f"Wrong labels: about {rate:.0%}{flagged}"


def _inherited(args: Namespace) -> dict[str, Any]:
    if args.overwrite:
        return {}
    return World.current().on_first(lambda: run_folder.inherited_settings(args.out))


def _config(args: Namespace, base: dict[str, Any]) -> Config:
    """The options given, over the preset's, over `base`."""
    given = {
        setting.name: getattr(args, setting.name) for setting in OPTIONS if setting.name in args
    }
    model = given.get("model", MODELS[0])
    paths = (*PATHS, "model") if model not in MODELS and os.path.isdir(model) else PATHS
    # A resumed run may be started from another folder.
    given |= {name: os.path.abspath(given[name]) for name in paths if name in given}
    usual = FINE_TUNING if given.get("fine_tune") else {}
    return Config(**usual | base | PRESETS.get(getattr(args, "preset", ""), {}) | given)
