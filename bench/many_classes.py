"""python -m bench.many_classes

What `LabelAudit` and `Auto` cost with 1,000 classes.
"""

import torch
from torch import nn

import ndsgd_kernels as nk
from bench.audit import peak_megabytes, seconds

CLASSES = 1000


def label_audit_memory(rows: int = 100_000) -> None:
    before = peak_megabytes()
    audit = nk.LabelAudit(torch.arange(rows) % CLASSES, CLASSES)
    for index in torch.arange(rows).split(256):
        audit.record(torch.randn(len(index), CLASSES), index)
    audit.end_epoch()
    audit.ranking()
    tensor = rows * CLASSES * 4 / 1e6
    print(f"LabelAudit: {peak_megabytes() - before:.0f} MB; one [N, K] tensor is {tensor:.0f} MB")


def auto_time(rows: int = 20_000, epochs: int = 8) -> None:
    clean = torch.arange(rows) % CLASSES
    x = torch.randn(CLASSES, 64)[clean] + 1.2 * torch.randn(rows, 64)
    labels = nk.corrupt_labels(clean, nk.noise_matrix("symmetric", CLASSES, 0.3))
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    loader = [(x[index], labels[index], index) for index in torch.randperm(rows).split(128)]
    auto = nk.Auto(model, optimizer, labels, epochs)

    def train() -> None:
        for batch, _, index in loader:
            optimizer.zero_grad()
            auto.loss(model(batch), index).backward()
            optimizer.step()

    for epoch in range(1, epochs + 1):
        training, ending = seconds(train), seconds(lambda: auto.end_epoch(loader))
        print(f"Auto, epoch {epoch}: training {training:.2f} s, end_epoch {ending:.2f} s")
    print(f"turn after epoch {auto.turning_point}, noise {auto.noise_rate:.1%} for 30%")


if __name__ == "__main__":
    torch.manual_seed(0)
    label_audit_memory()
    auto_time()
