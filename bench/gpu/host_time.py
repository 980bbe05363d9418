"""The host's time for a step of ViT-B and of GPT-2, plain and attached, without a GPU.

`python -m bench.gpu.host_time [--profile] [MODEL ...]`. The models are on the meta device, so
torch's ops only make their outputs, and Triton's real launchers call a stub of the driver. Left out
is the driver's own time for each launch, so their number is printed too. The times are means,
and so include garbage collection. Target: at most 8 ms added to ViT-B.
"""

import argparse
import cProfile
import ctypes
import pstats
import time

import torch
import transformers
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.backends.gpu import stub_driver

BATCH = 32


def vit_b():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    x = torch.randn(BATCH, 3, 224, 224, dtype=torch.bfloat16)
    return model, x, torch.randint(1000, (BATCH,))


def gpt2():
    config = transformers.GPT2Config(attn_pdrop=0)
    x, y = torch.randint(config.vocab_size, (2, BATCH, 256))
    return transformers.GPT2LMHeadModel(config), x, y


MODELS = {"vit_b": vit_b, "gpt2": gpt2}


def cheap_meta_kernels():
    """Gives the meta device ops that cost the host about what CUDA's do.

    torch replaces its C++ meta kernels by Python ones, which take 10 to 100 times as long. The
    frequent ops without a C++ one get the least Python that makes their outputs.
    """
    torch._meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    library, like = torch.library.Library("aten", "IMPL"), torch.empty_like

    def layer_norm(x, shape, *_):
        statistics = x.new_empty(2, *x.shape[: -len(shape)], 1, dtype=torch.float32)
        return like(x), *statistics

    def layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
        return tuple(like(t) if w else None for t, w in zip((x, weight, bias), wanted, strict=True))

    def convolution(x, weight, bias, stride, *_):
        return x.new_empty(len(x), len(weight), *(size // stride[0] for size in x.shape[2:]))

    def convolution_backward(grad, x, weight, *settings):
        return tuple(
            like(t) if w else None
            for t, w in zip((x, weight, weight[:, 0, 0, 0]), settings[-1], strict=True)
        )

    def attention(query, *_, **__):
        return like(query), query.new_empty(query.shape[:3])

    kernels = {
        "native_layer_norm": layer_norm,
        "native_layer_norm_backward": layer_norm_backward,
        "convolution": convolution,
        "convolution_backward": convolution_backward,
        "_scaled_dot_product_flash_attention_for_cpu": attention,
        "_scaled_dot_product_flash_attention_for_cpu_backward": (
            lambda grad, q, k, v, *_, **__: (like(q), like(k), like(v))
        ),
        "embedding": lambda table, ids, *_: table.new_empty(*ids.shape, table.size(1)),
        "native_dropout": lambda x, *_: (like(x), like(x, dtype=torch.bool)),
        "native_dropout_backward": lambda grad, *_: like(grad),
        "embedding_dense_backward": lambda grad, ids, rows, *_: grad.new_empty(rows, grad.size(-1)),
        "nll_loss_backward": lambda grad, x, *_: like(x),
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "Meta")
    for op, kernel in (torch._decomp.decomposition_table | torch._decomp.meta_table).items():
        if op.name().startswith("aten::") and _lacks_meta_kernel(op.name()):
            library.impl(op, kernel, "Meta")
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    F.scaled_dot_product_attention = lambda q, k, v, *_, **__: fused(q, k, v)[0]
    F.dropout = lambda x, p, *_, **__: torch.native_dropout(x, p, True)[0] if p else x
    return library


def _lacks_meta_kernel(name):
    has_meta = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(name) and not has_meta(name, "Meta")


def stepper(build, attached):
    with torch.device("meta"):
        model, x, y = build()
    optimizer = torch.optim.SGD(model.bfloat16().train().parameters(), lr=1e-3)
    if attached:
        nk.attach(model, optimizer, max_grad_norm=1.0, sigma=0.01)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(x).logits.flatten(0, -2), y.flatten()).backward()
        optimizer.step()

    return step


def triton_launches(library, step):
    launches = []
    callback = ctypes.CFUNCTYPE(None)(lambda: launches.append(None))
    library.watch_launches(callback)
    step()
    library.watch_launches(None)
    return len(launches)


def mean_milliseconds(steps, rounds):
    totals = [0.0] * len(steps)
    for _ in range(rounds):
        for place, step in enumerate(steps):
            start = time.perf_counter()
            step()
            totals[place] += time.perf_counter() - start
    return [1e3 * total / rounds for total in totals]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--profile", action="store_true", help="also profile the attached step")
    options = parser.parse_args()
    driver, _kernels = stub_driver.install(), cheap_meta_kernels()
    for name in options.models:
        steps = [stepper(MODELS[name], attached) for attached in (False, True)]
        mean_milliseconds(steps, 3)
        plain, attached = mean_milliseconds(steps, options.rounds)
        print(
            f"{name}: plain {plain:.1f} ms, attached {attached:.1f} ms, "
            f"added {attached - plain:.1f} ms; {triton_launches(driver, steps[1])} Triton launches"
        )
        if options.profile:
            with cProfile.Profile() as profile:
                mean_milliseconds(steps[1:], 10)
            pstats.Stats(profile).sort_stats("tottime").print_stats(40)


if __name__ == "__main__":
    main()
