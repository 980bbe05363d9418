"""The `ndsgd` command. Each subcommand imports what it needs, so `info` needs no extra."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import METHODS, PRESETS, Config, flag
from ndsgd_kernels.train.launch import World, joined

TRAIN_EXTRA = ("charset_normalizer", "matplotlib", "PIL", "sklearn", "tqdm")
TUNED = ("max_grad_norm", "sigma", "anneal", "lr", "batch_size")


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        with joined(), warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"ndsgd: {text}", file=sys.stderr)
            message = args.run(args)
            if World.current().rank == 0:
                print(message)
    except (InputError, OSError, FloatingPointError) as error:
        sys.exit(f"ndsgd: error: {error}")
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in TRAIN_EXTRA:
            raise
        sys.exit(f"ndsgd: error: {error}; run: pip install 'ndsgd_kernels[train]'")
    except KeyboardInterrupt:
        print("ndsgd: interrupted; the last finished epoch is saved", file=sys.stderr)
        sys.exit(130)


def _info(args: argparse.Namespace) -> str:
    from ndsgd_kernels.backends.info import describe

    return describe()


def _demo(args: argparse.Namespace) -> str:
    from ndsgd_kernels.train.demo import demo

    return demo(args.out, args.overwrite)


def _train(args: argparse.Namespace) -> str:
    from ndsgd_kernels.train.data import load_data
    from ndsgd_kernels.train.run import train
    from ndsgd_kernels.train.run_folder import stored_settings

    stored = World.current().on_first(lambda: stored_settings(args.out)) if args.resume else {}
    config = _config(args, stored)
    summary = train(
        config, load_data(config), args.out, resume=args.resume, overwrite=args.overwrite
    )
    split = "Held-out" if summary["test_is_held_out"] else "Test"
    lines = [
        f"{split} accuracy: {summary['final_test_accuracy']:.2%} "
        f"(best: {summary['best_test_accuracy']:.2%} in epoch {summary['best_epoch']})"
    ]
    if (rate := summary.get("estimated_noise_rate")) is not None:
        lines.append(f"Wrong labels: about {rate:.0%}")
    elif "estimated_noise_rate" in summary:
        lines.append("Labels were kept as given: judging them needs more epochs or more samples")
    return "\n".join([*lines, f"The model, curves.png and suspects.csv are in {args.out}"])


def _compare(args: argparse.Namespace) -> str:
    from ndsgd_kernels.train.compare import compare
    from ndsgd_kernels.train.data import load_data

    config = _config(args, {"method": args.methods[0]})
    data = load_data(config)
    return compare(config, data, args.out, args.methods, args.noises, args.seeds, args.overwrite)


def _tune(args: argparse.Namespace) -> str:
    from ndsgd_kernels.train.data import load_data
    from ndsgd_kernels.train.tune import default_candidates, tune

    config = _config(args, {"method": "ndsgd"})
    given = {name: values for name in TUNED if (values := getattr(args, f"try_{name}"))}
    candidates = default_candidates(config) | given
    chosen = tune(config, load_data(config), args.out, candidates, args.overwrite)
    options = " ".join(f"{flag(name)} {value:g}" for name, value in chosen.items())
    return f"Train with: --method {config.method} {options}"


def _config(args: argparse.Namespace, base: dict[str, Any]) -> Config:
    """The options given, over the preset's, over `base`."""
    given = {f.name: getattr(args, f.name) for f in fields(Config) if f.name in args}
    # A resumed run may be started from another folder.
    given |= {
        name: os.path.abspath(given[name]) for name in ("data", "noise_matrix") if name in given
    }
    return Config(**base | PRESETS.get(args.preset, {}) | given)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ndsgd", description="Train on partly wrong labels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run)
        if name != "info":
            sub.add_argument(
                "--out", type=Path, default=Path("runs", name), help=f"default: runs/{name}"
            )
            sub.add_argument("--overwrite", action="store_true", help="replace the runs in --out")
        return sub

    train = command("train", _train, "train one model, and list the labels to check")
    train.add_argument("--resume", action="store_true", help="continue the run in --out")
    _add_settings(train)

    compare = command("compare", _compare, "run methods × noise rates × seeds; resumes by itself")
    compare.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["ce", "ndsgd", "d2l", "auto"]
    )
    compare.add_argument("--noises", nargs="+", type=float, default=[0.0], help="default: 0")
    compare.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    _add_settings(compare, without=("method", "noise", "seed"))

    tune = command("tune", _tune, "pick C, σ, G and the learning rate with no clean labels")
    for name in TUNED:
        kind = int if name == "batch_size" else float
        tune.add_argument(flag(f"try_{name}"), nargs="+", type=kind, metavar="VALUE")
    _add_settings(tune)

    command("demo", _demo, "compare the methods on the bundled digits")
    command("info", _info, "say which backend each op will use, and why")
    return parser


def _add_settings(parser: argparse.ArgumentParser, without: Sequence[str] = ()) -> None:
    parser.add_argument("--preset", choices=PRESETS, help="a paper's protocol; options override it")
    for setting in (f for f in fields(Config) if f.name not in without):
        kind, text = setting.metadata["kind"], setting.metadata["help"]
        if kind is bool:
            how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        elif kind is tuple:
            how = {"nargs": "*", "type": int, "metavar": "EPOCH"}
        else:
            how = {"type": kind, "choices": setting.metadata.get("choices")}
        if setting.default not in (None, "", (), False):
            text += f" (default: {setting.default})"
        parser.add_argument(flag(setting.name), default=argparse.SUPPRESS, help=text, **how)
