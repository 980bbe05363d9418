"""What every clipping op owes: a sound registration, clear refusals and repeatable bits."""

import importlib

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from ndsgd_kernels.ops import routing

CONV = [3, 3], [1, 1], [1, 1], [1, 1]
STATE = torch.tensor([1, 2])
MODULES = {
    "grouped_squared_norms": "outer_squared_norms",
    "grouped_weight_grads": "weighted_weight_grad",
}


def op(name):
    importlib.import_module(f"ndsgd_kernels.ops.{MODULES.get(name, name)}")
    return getattr(torch.ops.ndsgd, name).default


def arguments(case, n):
    """The op's arguments for a case; their sizes grow with n."""
    r = torch.randn
    grads = [r(5 * n, n, 40 * n).mT, r(5 * n, 3)]
    return {
        "sample_squared_norms": lambda: (grads,),
        "per_sample_norms": lambda: (grads,),
        "weighted_sum": lambda: (grads, r(5 * n)),
        "clip_accumulate": lambda: (grads, 1.0, 0.5, STATE),
        "clip_accumulate/wide": lambda: ([r(9, 2000 * n * n)], 1.0, 0.5, STATE),
        "add_noise": lambda: (grads, [0.5, 1.0], [1.0, 2.0], [0, 77], STATE),
        "outer_squared_norms": lambda: (r(n, 3 * n, 20 * n), r(n, 3 * n, 30 * n)),
        "weighted_weight_grad": lambda: (r(n, 3 * n, 20 * n), r(n, 3 * n, 30 * n), r(n)),
        "grouped_squared_norms": lambda: ([r(n, 3, 9), r(n, 1, 4)], [r(n, 3, 5), r(n, 1, 7)]),
        "grouped_weight_grads": lambda: ([r(n, 3, 9), r(n, 1, 4)], [r(n, 3, 5), r(n, 1, 7)], r(n)),
        "conv_sample_grads": lambda: (r(n, n, 2 * n, 9), r(n, 20, 2 * n, 9), *CONV, 1),
        "conv_sample_grads/depthwise": lambda: (r(n, 20, n, n), r(n, 20, n, n), *CONV, 20),
        "conv_squared_norms": lambda: (r(n, 9 * n, 4, 4), r(n, 9 * n, 4, 4), *CONV, 1),
        "weighted_conv": lambda: (r(n, 9 * n, 4, 4), r(n, 9 * n, 4, 4), r(n), *CONV, 1),
        "affine_sample_grads": lambda: (r(n, 9 * n, 50), r(n, 9 * n, 50), r(n, 9 * n, 1), None),
        "embedding_squared_norms": lambda: (torch.randint(9, (n, 9 * n)), r(n, 9 * n, 50), 0),
    }[case]()


each_case = pytest.mark.parametrize(
    "case",
    [
        "sample_squared_norms",
        "per_sample_norms",
        "weighted_sum",
        "clip_accumulate",
        "clip_accumulate/wide",
        "add_noise",
        "outer_squared_norms",
        "weighted_weight_grad",
        "grouped_squared_norms",
        "grouped_weight_grads",
        "conv_sample_grads",
        "conv_sample_grads/depthwise",
        "conv_squared_norms",
        "weighted_conv",
        "affine_sample_grads",
        "embedding_squared_norms",
    ],
)


@each_case
def test_opcheck(case):
    name, values = case.partition("/")[0], arguments(case, 2)
    if name in ("per_sample_norms", "clip_accumulate"):
        for grad in values[0]:
            grad.requires_grad_()
    torch.library.opcheck(op(name), values)


@each_case
def test_any_thread_count_gives_the_same_bits(case):
    values, results, usual = arguments(case, 10), [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            copies = tree_map_only(torch.Tensor, torch.clone, values)
            result = op(case.partition("/")[0])(*copies)
            results.append(copies[0] if result is None else result)
    finally:
        torch.set_num_threads(usual)
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("sample_squared_norms", 0, [torch.ones(2), torch.ones(3)], "grads must agree"),
        ("weighted_sum", 1, torch.ones(3), "weights must be"),
        ("weighted_sum", 1, torch.ones(10).half(), "weights must be"),
        ("clip_accumulate", 3, None, "state must be given"),
        ("clip_accumulate", 3, torch.ones(2), "state must be"),
        ("add_noise", 0, [torch.ones(1).expand(3)] * 2, "expanded"),
        ("add_noise", 1, [1.0], "one entry for each"),
        ("add_noise", 2, [1.0, -1.0], "stds"),
        ("add_noise", 3, [0, -1], "offsets"),
        ("add_noise", 4, STATE[:1], "state must be"),
        ("outer_squared_norms", 1, torch.ones(2, 5, 3), "a and g must be"),
        ("outer_squared_norms", 1, torch.ones(2, 6, 3).double(), "g is torch.float64"),
        ("weighted_weight_grad", 2, torch.ones(2, 1), "weights must be"),
        ("grouped_squared_norms", 1, [torch.ones(2, 3, 5)], "one tensor for each layer"),
        ("grouped_weight_grads", 2, torch.ones(3), "weights must be"),
        ("conv_sample_grads", 0, torch.ones(2, 2), "x must be"),
        ("conv_sample_grads", 1, torch.ones(2, 20, 4, 10), "g must be"),
        ("conv_sample_grads", 2, [3], "kernel_size"),
        ("conv_squared_norms", 3, [1, 0], "stride"),
        ("conv_squared_norms", 4, [-1, 1], "padding"),
        ("conv_squared_norms", 5, [1, 2**40], "dilation"),
        ("conv_squared_norms", 6, 0, "groups"),
        ("conv_squared_norms", 6, 4, "groups"),
        ("weighted_conv", 2, torch.ones(3), "weights must be"),
        ("weighted_conv", 3, [5, 5], "g must be"),
        ("affine_sample_grads", 1, torch.ones(2, 18, 49), "x and g must"),
        ("affine_sample_grads", 2, torch.ones(2, 17, 1), "mean must"),
        ("affine_sample_grads", 3, torch.ones(1, 1, 1).half(), "rstd must"),
        ("embedding_squared_norms", 0, torch.ones(2, 18).int(), "ids must be"),
        ("embedding_squared_norms", 0, torch.ones(2, 19).long(), "ids and g must"),
    ],
)
def test_a_bad_argument_is_named(name, index, value, message):
    values = list(arguments(name, 2))
    values[index] = value
    with pytest.raises((TypeError, ValueError), match=message):
        op(name)(*values)


def test_absurd_padding_is_refused():
    x, far = torch.ones(1, 1, 1, 1, 1), [2**30] * 3
    with pytest.raises(ValueError, match="padding"):
        op("conv_squared_norms")(x, torch.ones(1, 1, 3, 3, 3), [1] * 3, far, far, [1] * 3, 1)


def test_grouped_layers_must_share_their_samples():
    layers = [torch.ones(2, 3, 4), torch.ones(1, 3, 4)]
    with pytest.raises(ValueError, match="number of samples"):
        op("grouped_squared_norms")(layers, layers)


def test_the_dispatcher_is_skipped_only_when_nothing_would_notice():
    call = routing.direct(op("sample_squared_norms"), lambda grads: None)
    x = torch.randn(3, 4, requires_grad=True)
    with torch.no_grad():
        assert call([x]) is None
        for lazy in (torch._neg_view(x), torch._efficientzerotensor(3, 4), x.to("meta")):
            assert call([x.to(lazy.device), lazy]).shape == (3,)
        for watcher in (FlopCounterMode(display=False), torch.autograd.profiler.profile()):
            with watcher:
                assert call([x]).shape == (3,)
    assert call([x]).shape == (3,)
