import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.train.batches import Batches
from ndsgd_kernels.train.launch import World

CPU = torch.device("cpu")


@given(st.integers(8, 300), st.integers(4, 64), st.integers(1, 3))
def test_the_ranks_see_each_sample_once_in_even_batches(samples, batch_size, ranks):
    y = torch.arange(samples)
    shares = [
        Batches(y[:, None], y, World(CPU, rank, ranks)).training(batch_size, 0)
        for rank in range(ranks)
    ]
    steps = [torch.cat([x[:, 0] for x, _, _ in step]) for step in zip(*shares, strict=True)]
    assert torch.cat(steps).sort().values.tolist() == y.tolist()
    assert max(map(len, steps)) <= min(batch_size, min(map(len, steps)) + 1)


def test_augmentation_gives_every_shift_and_flip_and_nothing_else():
    image = torch.rand(1, 3, 8, 16)
    padded = F.pad(image[0], (2, 2, 1, 1), mode="reflect")
    views = [padded[:, top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    expected = torch.stack([*views, *(view.flip(2) for view in views)])
    batches = Batches(image.expand(500, -1, -1, -1), torch.zeros(500), World(CPU), augment=True)
    x, _, _ = next(batches.training(500, 0))
    assert torch.equal(x.unique(dim=0), expected.unique(dim=0))
    assert torch.equal(next(iter(batches))[0][:1], image)
