"""The arguments of `attach`, and a model's life before, during and after it."""

import copy
import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth, zoo


def check_step(model, x, y, bound):
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()
    truth.assert_gradients(
        model, truth.clipped_mean(truth.classifier_gradients(model, x, y), bound)
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm"),
        ({"max_grad_norm": math.nan}, ValueError, "max_grad_norm"),
        ({"max_grad_norm": "1"}, TypeError, "max_grad_norm"),
        ({"max_grad_norm": {"head": 1}}, ValueError, r"no entry for layers\.0\.weight"),
        ({"max_grad_norm": {"": 1, "hed": 1}}, ValueError, "'hed'"),
        ({"sigma": -1}, ValueError, "sigma"),
        ({"sigma": math.inf}, ValueError, "sigma"),
        ({"reweight": torch.ones_like}, TypeError, "only one"),
        ({"norm_layers": "hed"}, ValueError, "hed"),
        ({"noise_multiplier": 1}, TypeError, "sigma or noise_multiplier"),
        ({"sigma": None, "noise_multiplier": 1, "max_grad_norm": math.inf}, ValueError, "finite"),
        ({"loss_reduction": "none"}, ValueError, "loss_reduction"),
        ({"loss_scale": 0}, ValueError, "loss_scale"),
        ({"expected_group_size": -1}, ValueError, "expected_group_size"),
        ({"batch_dim": -1}, ValueError, "batch_dim"),
        ({"exclude": ["nothing"]}, ValueError, "exclude"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"optimizer": 1}, TypeError, "optimizer"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_model_plain(options, error, message):
    model = zoo.build("perceptron", 1)[0]
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(error, match=message):
        nk.attach(model, **{"optimizer": optimizer, "max_grad_norm": 1, "sigma": 0} | options)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("name", ["self-attention", "weight norm", "custom function"])
def test_per_layer_bounds(name):
    model, x, y = zoo.build(name, 6)
    grads = truth.classifier_gradients(model, x, y)
    special = next(each for each in grads if grads[each].ndim > 2)
    layers = {"head": {}, special: {}, "": {}}
    for each, grad in grads.items():
        layers["head" if each.startswith("head") else each if each == special else ""][each] = grad
    bounds = {key: 0.9 * truth.norms_of(layer).median().item() for key, layer in layers.items()}
    _, clipper = truth.attached(model, bounds)
    F.cross_entropy(model(x), y).backward()
    for key, layer in layers.items():
        truth.assert_gradients(model, truth.clipped_mean(layer, bounds[key]))
    torch.testing.assert_close(clipper.norms, truth.norms_of(grads).float())
    clipped = torch.stack([truth.norms_of(layers[key]) > bounds[key] for key in layers]).any(0)
    assert clipper.clipped_share == clipped.double().mean()


def test_parameters_that_only_one_side_knows():
    model, x, y = zoo.build("perceptron", 5)
    with pytest.raises(nk.ClippingError, match=r"head\.weight is trainable"):
        nk.attach(model, torch.optim.SGD(model.layers.parameters()), 1, 0)
    stray = nn.Parameter(torch.ones(7))
    optimizer = torch.optim.SGD([*model.layers.parameters(), stray])
    with pytest.raises(nk.ClippingError, match=r"\['params'\]\[3\], of shape \[7\]"):
        nk.attach(model, optimizer, 1, 0, exclude=["head"])

    grads = truth.classifier_gradients(model, x, y)
    nk.attach(model, optimizer, 0.01, 0, exclude=[model.head, stray])
    F.cross_entropy(model(x), y).backward()
    plain = {name: grads.pop(name).mean(0) for name in ("head.weight", "head.bias")}
    truth.assert_gradients(model, plain)
    truth.assert_gradients(model, truth.clipped_mean(grads, 0.01))


@pytest.mark.parametrize("name", ["perceptron", "checkpoint"])
def test_inputs_get_their_plain_gradient(name):
    model, x, y = zoo.build(name, 5)
    (plain,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
    truth.attached(model, 0.01)
    F.cross_entropy(model(x), y).backward(inputs=[x])
    assert model.head.weight.grad is None
    F.cross_entropy(model(x), y).backward()
    torch.testing.assert_close(x.grad, 2 * plain)


def test_layers_frozen_unfrozen_moved_and_added():
    model, x, y = zoo.build("perceptron", 5)
    optimizer, _ = truth.attached(model, 0.1)
    for trains in (False, True):
        model.layers[0].requires_grad_(trains)
        check_step(model, x, y, 0.1)
    model.layers[0], model.layers[2] = model.layers[2], model.layers[0]
    check_step(model.double(), x.double(), y, 0.1)
    model.layers.append(zoo.square().double())
    with pytest.raises(nk.ClippingError, match=r"layers\.3\.weight is trainable"):
        check_step(model, x.double(), y, 0.1)
    optimizer.add_param_group({"params": model.layers[3].parameters()})
    check_step(model, x.double(), y, 0.1)


@pytest.mark.parametrize("name", ["perceptron", "weight norm", "custom function"])
def test_a_gradient_hook_sees_the_clipped_gradient_once(name):
    model, x, y = zoo.build(name, 5)
    wanted = truth.clipped_mean(truth.classifier_gradients(model, x, y), 0.1)
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: 2 * grad)
    truth.attached(model, 0.1)
    F.cross_entropy(model(x), y).backward()
    truth.assert_gradients(model, {name: 2 * grad for name, grad in wanted.items()})


def test_two_models_in_one_graph():
    (first, x, y), second = zoo.build("perceptron", 5), nn.Linear(3, 3)
    both = nn.Sequential(first, second)
    grads = truth.classifier_gradients(both, x, y)
    truth.attached(first, 0.01)
    truth.attached(second, 0.02)
    F.cross_entropy(both(x), y).backward()
    for prefix, bound in (("0.", 0.01), ("1.", 0.02)):
        part = {name: grad for name, grad in grads.items() if name.startswith(prefix)}
        truth.assert_gradients(both, truth.clipped_mean(part, bound))


def test_one_clipper_at_a_time():
    model, x, y = zoo.build("perceptron", 5)
    _, clipper = truth.attached(model)
    with pytest.raises(nk.ClippingError, match="detach"):
        truth.attached(model)
    clipper.detach()
    truth.attached(model, 0.1)
    check_step(model, x, y, 0.1)


def test_a_lazy_model():
    model, x, y = zoo.stack(nn.LazyLinear(4)), zoo.vectors(5), torch.randint(3, (5,))
    truth.attached(model, 0.1)
    check_step(model, x, y, 0.1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_torchscript_layer():
    model = nn.Sequential(zoo.square(), nn.Sequential(zoo.square(), nn.Tanh(), zoo.square()))
    x, y = zoo.vectors(5), torch.randint(3, (5,))
    wanted = truth.clipped_mean(truth.classifier_gradients(model, x, y), 0.1)
    model[1] = torch.jit.script(model[1])
    truth.attached(model, 0.1)
    for _ in range(4):  # the executor fuses the graph after a few runs
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        truth.assert_gradients(model, wanted)


def test_export():
    model, x = nn.Sequential(zoo.square(), nn.Tanh()), zoo.vectors(5)
    truth.attached(model)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_backward_in_another_thread():
    model, x, y = zoo.build("perceptron", 5)
    truth.attached(model, 0.1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(F.cross_entropy(model(x), y).backward).result()
    truth.assert_gradients(model, truth.clipped_mean(truth.classifier_gradients(model, x, y), 0.1))


def test_a_penalty_over_clipped_excluded_and_frozen_parameters():
    model, x, y = zoo.build("perceptron", 5)
    model.layers[0].bias.requires_grad_(False)

    def loss():
        return (
            F.cross_entropy(model(x), y) + nn.utils.parameters_to_vector(model.parameters()).norm()
        )

    parameters = truth.trainable(model)
    plain = dict(zip(parameters, torch.autograd.grad(loss(), [*parameters.values()]), strict=True))
    truth.attached(model, math.inf, exclude="head")
    loss().backward()
    truth.assert_gradients(model, plain)


def test_create_graph_is_refused():
    model, x, y = zoo.build("perceptron", 5)
    truth.attached(model)
    with pytest.raises(nk.ClippingError, match="create_graph"):
        F.cross_entropy(model(x), y).backward(create_graph=True)


@pytest.mark.parametrize("way", ["detach", "deepcopy", "pickle"])
def test_what_is_left_is_a_plain_model(way):
    model = nn.Sequential(zoo.square(), nn.ReLU(), zoo.square())
    keys, x = list(model.state_dict()), zoo.vectors(5)
    plain = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    optimizer, clipper = truth.attached(model, 0.01, 1)
    assert list(model.state_dict()) == keys
    assert b"ndsgd" not in pickle.dumps([model, optimizer])
    if way == "detach":
        clipper.detach()
    else:
        model = copy.deepcopy(model) if way == "deepcopy" else pickle.loads(pickle.dumps(model))
    assert vars(model).keys() == vars(nn.Sequential()).keys()
    model(x).sum().backward()
    optimizer.step()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(plain))


def live_tensors():
    return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())


@pytest.mark.parametrize("name", ["perceptron", "checkpoint", "custom function"])
def test_nothing_is_kept_even_without_the_cycle_collector(name):
    model, x, y = zoo.build(name, 3)
    optimizer, _ = truth.attached(model, 0.1, 0.001)
    counts = []
    gc.collect()
    gc.disable()
    try:
        for steps in (3, 300 if name == "perceptron" else 30):
            for _ in range(steps):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                model(x)
            counts.append(live_tensors())
    finally:
        gc.enable()
    assert counts[0] == counts[1]


def test_a_dropped_model_is_freed():
    model = zoo.square()
    truth.attached(model)
    model(zoo.vectors(2)).sum().backward()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("name", ["perceptron", "checkpoint"])
def test_hostile_gradients(name):
    model, x, y = zoo.build(name, 4)
    grads = {n: 1e25 * g for n, g in truth.classifier_gradients(model, x, y).items()}
    truth.attached(model, 0.5)
    (1e25 * F.cross_entropy(model(x), y)).backward()
    truth.assert_gradients(model, truth.clipped_mean(grads, 0.5))
    for poison in (math.nan, math.inf):
        model.zero_grad()
        (model(x) * torch.tensor([1, poison, 1, 1])[:, None]).sum().backward()
        assert not model.head.weight.grad.isfinite().any()
