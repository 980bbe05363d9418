"""The manual's code runs, its links lead somewhere, and it names everything that is public."""

import inspect
import re
import shlex
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ndsgd_kernels as nk
from ndsgd_kernels.train.cli import _parser

ROOT = Path(__file__).parents[1]
PAGES = {
    path.stem: path.relative_to(ROOT)
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def blocks(page, language):
    return [code for kind, code in FENCED.findall(read(PAGES[page])) if kind == language]


def run_page(page):
    """A page whose blocks form one program."""
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    return names


def yours():
    """What a fragment takes for granted that its reader has."""
    features, labels = torch.randn(160, 8), torch.arange(160) % 4
    features += 5 * F.one_hot(labels, 8)
    encoder = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    model = nn.Sequential(OrderedDict(encoder=encoder, head=nn.Linear(8, 4)))
    dataset = TensorDataset(features, labels)
    loader = DataLoader(dataset, batch_size=40)
    return {
        **{"torch": torch, "nn": nn, "F": F, "nk": nk, "DataLoader": DataLoader},
        **{"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)},
        **{"tensor_dataset": dataset, "loader": loader, "four_batches": list(loader)},
        **{"features": features, "labels": labels, "x": features[:16], "y": labels[:16]},
    }


@pytest.mark.parametrize("page", ["README", "clipping", "errors", "from-opacus", "norms"])
def test_each_fragment_runs(page):
    if page == "from-opacus":
        pytest.importorskip("opacus")
    assert blocks(page, "python")
    for block in blocks(page, "python"):
        # One model cannot be attached twice, so such lines are alternatives.
        lines = block.splitlines()
        for code in lines if all(line.startswith("nk.attach(") for line in lines) else [block]:
            names = yours()
            exec(code, names)
            assert all(parameter.isfinite().all() for parameter in names["model"].parameters())


def test_the_adapters_attach(tmp_path):
    lightning, hf = pytest.importorskip("lightning"), pytest.importorskip("transformers")
    for_lightning, for_trainer, for_accelerate = blocks("frameworks", "python")[:3]
    names = {"L": lightning}
    exec(for_lightning, names)
    assert isinstance(names["trainer"].callbacks[0], names["NDSGDCallback"])

    trainer = hf.Trainer(yours()["model"], hf.TrainingArguments(tmp_path))
    exec(for_trainer, names := {"trainer": trainer})
    assert isinstance(trainer.callback_handler.callbacks[-1], names["NDSGDCallback"])

    exec(for_accelerate, names := yours() | {"accelerator": trainer.accelerator})
    assert isinstance(names["clipper"], nk.Clipper)


@pytest.mark.parametrize("page", ["audit", "from-cleanlab"])
def test_the_audits_find_the_wrong_labels(page):
    wrong = run_page(page)["report"].wrong
    assert wrong[:40].sum() >= 30
    assert wrong[40:].mean() < 0.02


def test_the_choice_of_a_method_measures_the_noise():
    assert run_page("choosing")["auto"].noise_rate == pytest.approx(0.3, abs=0.05)


def test_the_move_from_faiss_ends_with_a_working_index():
    names = run_page("from-faiss")
    assert names["indices"].shape == (5000, 10)
    assert names["restored"].search(names["rows"][7:8], 1)[1].item() == 7


def test_the_clipping_ops_give_the_shapes_in_the_comments():
    names = run_page("clip-ops")
    assert (names["norms"].shape, names["total"]["weight"].shape) == ((128,), (10, 784))


@pytest.mark.parametrize("page", ["README", "cleaning", "trainer"])
def test_the_command_lines_are_understood(page):
    lines = [line for code in blocks(page, "sh") for line in code.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ndsgd ")]
    assert commands
    for words in commands:
        assert _parser().parse_args(words).command == words[0]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(path)), re.MULTILINE)
    plain = [re.sub(r"\]\(.*?\)", "", heading).lower() for heading in headings]
    return {re.sub(r"[^\w\- ]", "", heading).replace(" ", "-") for heading in plain}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", read(PAGES[page]))):
        file, _, anchor = link.partition("#")
        target = ROOT / (PAGES[page].parent / file if file else PAGES[page])
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = read("README.md")
    assert [page for page, path in PAGES.items() if f"({path.as_posix()})" not in readme] == [
        "README"
    ]


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"`(\w+)", read("docs/api.md")))
    assert set(nk.__all__) <= listed


def test_every_public_name_and_method_has_a_docstring():
    missing = []
    for name in set(nk.__all__) - {"__version__"}:
        value = getattr(nk, name)
        if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # a dataclass's own
            missing.append(name)
        for member, method in vars(value).items() if inspect.isclass(value) else ():
            is_method = inspect.isfunction(method) or isinstance(method, property)
            if (
                is_method
                and not member.startswith("_")
                and not inspect.getdoc(getattr(value, member))
            ):
                missing.append(f"{name}.{member}")
    assert not missing
