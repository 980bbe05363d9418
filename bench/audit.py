"""python -m bench.audit {quality,speed,scale} --data DATA

`nk.audit` beside cleanlab on the same features. DATA is as in bench.accuracy.

quality  F1 of the flagged rows and the error of the noise rate, on real and simulated wrong labels
speed    CIFAR-10's 50,000 × 384 features, against Datalab
scale    processor time and peak memory for synthetic `--rows` × `--columns` in `--classes`
"""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import ndsgd_kernels as nk
from bench.accuracy import sets

CROWDS = {
    "worst": "worse_label",
    "random 1": "random_label1",
    "aggregate": "aggre_label",
    "random 2": "random_label2",
    "clean": "clean_label",
}
SIMULATED = [("symmetric", 0.2), ("symmetric", 0.4), ("pair", 0.2), ("pair", 0.4)]
SETS = ["cifar", "cifar-1500", "mnist", "news-tfidf", "news-1200", "news-minilm"]


def dinov2(root: Path) -> Tensor:
    return torch.from_numpy(np.load(root / "cifar10n-worst-dinov2.npz")["x_train"]).float()


def cases(root: Path, name: str) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Each kind of labels, with the features, the labels and the true labels."""
    if name.startswith("cifar"):
        x = dinov2(root)[: 1500 if name == "cifar-1500" else None]
        clean = sets.crowd_labels(root, "clean_label")[: len(x)]
        for kind, key in CROWDS.items():
            yield kind, x, sets.crowd_labels(root, key)[: len(x)], clean
        return
    source = {"mnist": sets.mnist, "news-minilm": sets.news_minilm}.get(name, sets.news_tfidf)
    x, clean = (each[: 1200 if name == "news-1200" else 10_000] for each in source(root)[:2])
    generator = torch.Generator().manual_seed(1)
    for kind, rate in SIMULATED:
        matrix = nk.noise_matrix(kind, int(clean.max()) + 1, rate)
        yield kind, x.flatten(1), nk.corrupt_labels(clean, matrix, generator), clean
    yield "clean", x.flatten(1), clean, clean


def cleanlab_findings(x: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Flags and scores, by cleanlab's defaults on five logistic regressions."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    y, model = labels.numpy(), LogisticRegression(max_iter=300)
    probabilities = cross_val_predict(model, F.normalize(x).numpy(), y, method="predict_proba")
    flags = find_label_issues(y, probabilities, n_jobs=1)
    return flags, 1 - get_label_quality_scores(y, probabilities)


def quality(options: argparse.Namespace) -> None:
    from sklearn.metrics import f1_score, roc_auc_score

    print("| Features | Labels | Wrong | Estimate | F1 | cleanlab | Ratio | AUROC | cleanlab |")
    print("|---" * 9 + "|")
    for name in options.sets:
        for kind, x, labels, clean in cases(options.data, name):
            wrong, report = (labels != clean).numpy(), nk.audit(x.numpy(), labels)
            found = [(report.wrong, report.score), cleanlab_findings(x, labels)]
            estimate = "None" if report.noise_rate is None else f"{report.noise_rate:.1%}"
            cells = [name, kind, f"{wrong.mean():.1%}", estimate]
            if wrong.any():
                ours, theirs = (f1_score(wrong, flags) for flags, _ in found)
                cells += [f"{ours:.3f}", f"{theirs:.3f}", f"{(1 - ours) / (1 - theirs):.2f}"]
                cells += [f"{roc_auc_score(wrong, score):.3f}" for _, score in found]
            else:
                cells += [f"{flags.mean():.2%} flagged" for flags, _ in found] + [""] * 3
            print(f"| {' | '.join(cells)} |", flush=True)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def speed(options: argparse.Namespace) -> None:
    from cleanlab import Datalab

    x = dinov2(options.data).numpy()
    labels = sets.crowd_labels(options.data, "worse_label").numpy()
    # The same three findings as ours, without Datalab's further checks.
    issues = {"label": {}, "outlier": {}, "near_duplicate": {}}
    lab = Datalab({"label": labels}, label_name="label", verbosity=0)
    ours = seconds(lambda: nk.audit(x, labels))
    print(f"audit {ours:.2f} s", flush=True)
    theirs = seconds(lambda: lab.find_issues(features=x, issue_types=issues))
    print(f"Datalab {theirs:.1f} s: {theirs / ours:.1f}×")


def scale(options: argparse.Namespace) -> None:
    """Classes that spread along 32 directions, as embeddings do, with 20% wrong labels."""
    torch.manual_seed(0)
    clean = torch.arange(options.rows) % options.classes
    latent = torch.randn(options.classes, 32)[clean] + 0.8 * torch.randn(options.rows, 32)
    x = torch.randn(options.rows, options.columns).addmm_(latent, torch.randn(32, options.columns))
    moved = (clean + torch.randint(1, options.classes, clean.shape)) % options.classes
    labels = moved.where(torch.rand(options.rows) < 0.2, clean)
    before, start = peak_megabytes(), time.process_time()
    marks = []
    report = nk.audit(x, labels, progress=lambda _: marks.append(time.process_time()))
    print(
        f"{time.process_time() - start:.1f} CPU-s, of which the search {marks[-1] - start:.1f} s; "
        f"{peak_megabytes() - before:.0f} MB beside {x.nbytes / 1e6:.0f} MB of features; {report}"
    )


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parts = {"quality": quality, "speed": speed, "scale": scale}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--columns", type=int, default=384)
    parser.add_argument("--classes", type=int, default=10)
    options = parser.parse_args()
    if options.data is None and options.part != "scale":
        parser.error(f"{options.part} needs --data")
    parts[options.part](options)


if __name__ == "__main__":
    main()
