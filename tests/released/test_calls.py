"""What the manual of release 0.1.0 tells users to call still runs, and gives what it gave.

The calls below are frozen. To write calls.pt again, run this file with that release on the path.
"""

import importlib
import inspect
import math
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk

FILE = Path(__file__).with_name("calls.pt")
ELSEWHERE = [
    "integrations.accelerate:attach",
    *(
        f"integrations.{framework}:{name}Callback"
        for framework in ("huggingface", "lightning")
        for name in ("NDSGD", "D2L", "LID")
    ),
    "train.classifier:Classifier.load",
    "train.classifier:Classifier.predict",
]
COMMANDS = [
    "train --data photos/ --out runs/photos",
    "train --resume --out runs/photos",
    "train --data d --dataset mnist --download --image-size 32 --method forward --model cnn9 "
    "--epochs 1 --batch-size 8 --optimizer sgd --lr 0.1 --lr-drops 7 10 --weight-decay 0.1 "
    "--augment --train-size 9 --seed 1 --noise-kind matrix --noise-matrix p.csv --overwrite",
    "train --data d --preset ndsgd-news --noise 0.2 --max-grad-norm 1 --sigma 0.01 --anneal 0.3",
    "train --data d --method d2l --base-loss sce --warmup 3 --lgd --lgd-rounds 2 --csr --tsne",
    "compare --data mnist/ --model mlp --methods ce d2l auto --noises 0 0.4 --seeds 0 1 2",
    "tune --data data.npz --try-lr 0.001 0.003",
    "demo",
    "info",
]


def problem():
    torch.manual_seed(0)
    x = torch.randn(48, 6)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    return model, torch.optim.SGD(model.parameters(), 0.1), x, x[:, :3].argmax(1)


def clipped(*arguments, backwards=1, **options):
    model, optimizer, x, y = problem()
    clipper = nk.attach(model, optimizer, *arguments, seed=3, **options)
    reduction = options.get("loss_reduction", "mean")
    for _ in range(2):
        optimizer.zero_grad()
        for rows in torch.arange(48).chunk(backwards):
            (F.cross_entropy(model(x[rows]), y[rows], reduction=reduction) / backwards).backward()
        optimizer.step()
    results = [model.state_dict(), clipper.norms, float(clipper.clipped_share), clipper.steps]
    assert clipper.report()
    clipper.detach()
    return results


def clipping():
    return [
        clipped(max_grad_norm=1.0, sigma=0.01),
        clipped(1.0, nk.annealed_sigma(0.3)),
        clipped({"2": 0.5, "": 2.0}, {"0.weight": 0.0, "": 0.01}),
        clipped(max_grad_norm=1.0, noise_multiplier=0.5),
        clipped(1.0, 0.01, loss_scale=1 / 4, backwards=4),
        clipped(1.0, 0.01, expected_group_size=128),
        clipped(math.inf, 0, loss_reduction="sum", batch_dim=0, methods="forward"),
        clipped(0.5, 0.01, exclude=["2.bias"]),
    ]


def sampling():
    sampler = nk.PoissonSampler(48, 16, torch.Generator().manual_seed(0))
    return list(DataLoader(TensorDataset(torch.arange(48)), batch_size=None, sampler=sampler))


def held_gradients():
    grads = {"weight": torch.randn(16, 3, 5), "bias": torch.randn(16, 3)}
    seeded = torch.Generator().manual_seed(1)
    return [
        nk.per_sample_norms(grads),
        nk.clip_accumulate(grads, max_grad_norm=1.0, sigma=0.01),
        nk.clip_accumulate(grads["bias"], 1.0, 0.1, out=torch.ones(3), generator=seeded),
    ]


def neighbours():
    x, queries = torch.randn(40, 6, requires_grad=True), torch.randn(3, 6)
    with nk.backend("reference"):
        forced = nk.knn(queries, 2, x)
    return [
        forced,
        nk.knn(x, 5, progress=lambda share: None),
        nk.knn(queries, 20, reference=x, metric="cosine"),
        nk.knn(x.view(2, 20, 6), 2, batched=True),
        nk.lid(x),
        torch.autograd.grad(nk.lid_regularizer(x) + nk.lid_regularizer(x, 10, target=3.0), x),
        [nk.local_dimension(x, 10, estimator=e) for e in ("hill", "mle", "unbiased", "moments")],
        nk.pooled_dimension(nk.lid(x), pooling="harmonic"),
        nk.intrinsic_dimension(x),
        nk.two_nn(x),
    ]


def losses():
    logits, labels = torch.randn(8, 3), torch.arange(8) % 3
    matrix = nk.check_noise_matrix(nk.noise_matrix("pair", 3, 0.2))
    corrections = [nk.ForwardCorrection(matrix), nk.BackwardCorrection(matrix)]
    functions = [*corrections, nk.boot_hard, nk.boot_soft, nk.symmetric_cross_entropy]
    return [function(logits, labels) for function in functions]


def experiments():
    model, _, x, y = problem()
    with nk.evaluating(model):
        logits = model(x)
    audit = nk.LabelAudit(y, 3)
    audit.record(logits, torch.arange(48))
    audit.end_epoch()
    loader = DataLoader(nk.Indexed(TensorDataset(x, y)), batch_size=16)
    limited = nk.LimitedGD(model, y, 3)
    return [
        nk.corrupt_labels(
            y, nk.noise_matrix("symmetric", 3, 0.4), torch.Generator().manual_seed(0)
        ),
        nk.noise_matrix([1, 2, 0], 3, 0.3),
        nk.layer_lid(model, "1", loader),
        nk.critical_sample_ratio(model, x, 200.0),
        list(audit.ranking()),
        limited.end_epoch(loader),
        limited.relabel(loader),
    ]


PROGRAMS = {
    program.__name__: program
    for program in (clipping, sampling, held_gradients, neighbours, losses, experiments)
}


def run(name):
    torch.manual_seed(0)
    return PROGRAMS[name]()


def find(place):
    module, _, path = place.partition(":")
    found = importlib.import_module(f"ndsgd_kernels.{module}".rstrip("."))
    for name in path.split("."):
        found = getattr(found, name)
    return found


def parameters(place):
    """Each one's name, whether it may be passed by position, and its default if that is plain."""
    return [
        (
            each.name,
            each.kind is each.POSITIONAL_OR_KEYWORD,
            [each.default] if isinstance(each.default, int | float | str | None) else [],
        )
        for each in inspect.signature(find(place)).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def public_places():
    for name in nk.__all__:
        value = getattr(nk, name)
        if name not in ("Clipper", "ClippingError"):
            yield f":{name}"
        if inspect.isclass(value):
            for method, _ in inspect.getmembers(value, inspect.isfunction):
                if not method.startswith("_"):
                    yield f":{name}.{method}"


@pytest.fixture(scope="module")
def released():
    return torch.load(FILE, weights_only=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_calls_give_what_they_gave(name, released):
    torch.testing.assert_close(run(name), released["results"][name], rtol=1e-4, atol=1e-5)


def test_every_parameter_keeps_its_name_place_and_default(released):
    for place, before in released["parameters"].items():
        now = parameters(place)
        by_position = [
            [name for name, positional, _ in side if positional] for side in (before, now)
        ]
        assert by_position[1][: len(by_position[0])] == by_position[0], place
        defaults = {name: default for name, _, default in now}
        for name, _, default in before:
            assert name in defaults, f"{place} has lost {name}"
            assert not default or defaults[name] == default, f"{place} has changed {name}"


@pytest.mark.parametrize("line", COMMANDS)
def test_the_command_lines_are_understood(line):
    from ndsgd_kernels.train.cli import _parser

    assert _parser().parse_args(shlex.split(line)).command == line.split()[0]


if __name__ == "__main__":
    signatures = {place: parameters(place) for place in [*public_places(), *ELSEWHERE]}
    torch.save({"parameters": signatures, "results": {name: run(name) for name in PROGRAMS}}, FILE)
