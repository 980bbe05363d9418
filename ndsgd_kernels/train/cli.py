"""The `ndsgd` command. Each subcommand imports what it needs, so `info` needs no extra."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import DATA_OPTIONS, METHODS, OPTIONS, PRESETS, TUNED, flag
from ndsgd_kernels.train.launch import World, joined

TRAIN_EXTRA = (
    "chardet",
    "huggingface_hub",
    "matplotlib",
    "pandas",
    "pi_heif",
    "PIL",
    "sklearn",
    "tqdm",
    "transformers",
)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        with joined(), warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"ndsgd: {text}", file=sys.stderr)
            message = _run(args)
            if World.current().rank == 0:
                print(message)
    except (InputError, OSError, FloatingPointError) as error:
        sys.exit(f"ndsgd: error: {error}")
    except MemoryError as error:
        sys.exit(f"ndsgd: error: the data does not fit in memory: {error}")
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in TRAIN_EXTRA:
            raise
        sys.exit(f"ndsgd: error: {error}; run: pip install 'ndsgd_kernels[train]'")
    except KeyboardInterrupt:
        print("ndsgd: interrupted; finished epochs and embeddings are saved", file=sys.stderr)
        sys.exit(130)


def _run(args: argparse.Namespace) -> str:
    if args.command == "info":
        from ndsgd_kernels.backends.info import describe

        return describe()
    from ndsgd_kernels.train import commands

    return getattr(commands, args.command)(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ndsgd", description="Train on partly wrong labels.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        if name not in ("info", "predict"):
            sub.add_argument(
                "--out", type=Path, default=Path("runs", name), help=f"default: runs/{name}"
            )
            sub.add_argument("--overwrite", action="store_true", help="replace what is in --out")
        return sub

    audit = command("audit", "list wrong labels, duplicates and outliers, with no training")
    _add_options(audit, DATA_OPTIONS)

    train = command("train", "train one model, and list the labels to check")
    train.add_argument("--resume", action="store_true", help="continue the run in --out")
    _add_settings(train)

    predict = command("predict", "label new files, rows or strings with a trained model")
    predict.add_argument("samples", nargs="*", help="files and folders, one table, or one array")
    predict.add_argument(
        "--run", default="runs/train", help="the run's folder; default: runs/train"
    )
    predict.add_argument("--text", nargs="+", action="extend", help="strings, in place of files")
    predict.add_argument("--out", type=Path, help="a CSV to write; default: the standard output")
    predict.add_argument("--overwrite", action="store_true", help="replace --out")
    predict.add_argument("--model", help="a folder with the run's encoder, if it has moved")
    predict.add_argument("--images", type=Path, help="folder that a table's image paths start from")
    predict.add_argument("--encoding", nargs=1, default=(), help="of the text files; else detected")

    compare = command("compare", "run methods × noise rates × seeds; resumes by itself")
    compare.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["ce", "ndsgd", "d2l", "auto"]
    )
    compare.add_argument("--noises", nargs="+", type=float, default=[0.0], help="default: 0")
    compare.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    _add_settings(compare, without=("method", "noise", "seed"))

    tune = command("tune", "pick C, σ, G and the learning rate with no clean labels")
    for name in TUNED:
        kind = int if name == "batch_size" else float
        tune.add_argument(flag(f"try_{name}"), nargs="+", type=kind, metavar="VALUE")
    _add_settings(tune)

    command("demo", "compare the methods on the bundled digits")
    command("info", "say which backend each op will use, and why")
    return parser


def _add_settings(parser: argparse.ArgumentParser, without: Sequence[str] = ()) -> None:
    parser.add_argument("--preset", choices=PRESETS, help="a paper's protocol; options override it")
    _add_options(parser, [setting for setting in OPTIONS if setting.name not in without])


def _add_options(parser: argparse.ArgumentParser, settings: Sequence[Field]) -> None:
    for setting in settings:
        kind, text = setting.metadata["kind"], setting.metadata["help"]
        if kind is bool:
            how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        elif setting.default == ():
            how = {"nargs": "*", "type": kind}
        else:
            how = {"type": kind, "choices": setting.metadata.get("choices")}
        if setting.default not in (None, "", (), False):
            text += f" (default: {setting.default})"
        parser.add_argument(flag(setting.name), default=argparse.SUPPRESS, help=text, **how)
