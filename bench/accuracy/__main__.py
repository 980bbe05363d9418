"""python -m bench.accuracy --data DATA --out OUT

DATA holds MNIST/, 20news/, cifar10.npz, cifar10n-worst-dinov2.npz and cifar10n/cifar10n.npz. Each
run is kept in OUT, and the table shows all that OUT holds, so columns can be run one at a time.
"""

import argparse
import itertools
import json
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from bench.accuracy.methods import METHODS
from bench.accuracy.run import run
from bench.accuracy.tasks import DESIGN, LONG, TASKS


def table_row(name: str, out: Path) -> list[str]:
    """Means over the seeds. "Won back" is a share of what plain training loses after its best."""
    runs = {
        method: [json.loads(file.read_text()) for file in sorted(out.glob(f"{name}.{method}.*"))]
        for method in METHODS
    }
    if not (plain := runs.pop("plain")):
        return []
    last, best = fmean(r["scores"][-1] for r in plain), fmean(max(r["scores"]) for r in plain)
    role = "design" if name in DESIGN else "held out"
    cells = [name, role, f"{plain[0]['wrong']:.0%}", f"{last:.1f}", f"{best:.1f}"]
    for each in runs.values():
        if not each:
            cells += ["", "", ""]
            continue
        score = fmean(r["scores"][-1] for r in each)
        won_back = f"{(score - last) / (best - last):.0%}" if best - last > 1 else ""
        found = (f"{key} {[r['found'][key] for r in each]}" for key in each[0]["found"])
        cells += [f"{score:.1f}", won_back, ", ".join(found)]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--tasks", nargs="*", choices=TASKS, default=[t for t in TASKS if t not in LONG]
    )
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    runs = list(itertools.product(options.tasks, options.methods, options.seeds))
    for name, method, seed in tqdm(runs, disable=None):
        if result := run(TASKS[name], METHODS[method], options.data, seed):
            (options.out / f"{name}.{method}.{seed}.json").write_text(json.dumps(result))
    header = ["Task", "Role", "Wrong labels", "Plain", "Its best epoch"]
    for method in list(METHODS)[1:]:
        header += [method, "Won back", "Found"]
    rows = [header, ["---"] * len(header), *(table_row(name, options.out) for name in TASKS)]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows if row))


if __name__ == "__main__":
    main()
