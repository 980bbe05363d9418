"""What `attach` changes in torch stays out of everyone else's way, and is undone."""

import copy
import gc
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch.nn import functional as F

import ndsgd_kernels as nk
from ndsgd_kernels.clipping._torch import required
from tests.clipping import truth, zoo


def patched():
    functions = vars(torch.Tensor).get("detach"), vars(torch._VF).get("lstm")
    return torch.autograd._engine_run_backward, vars(torch.Tensor)["register_hook"], *functions


def test_torch_is_restored_when_an_attached_model_is_collected():
    truth.detach_all()
    before, model = patched(), zoo.square()
    truth.attached(model)
    assert patched() != before
    del model
    gc.collect()
    assert patched() == before


@pytest.mark.parametrize("theirs", ["before", "after"])
def test_another_librarys_patch_stays_in_the_chain(theirs, monkeypatch):
    truth.detach_all()
    calls, (model, x, y) = [], zoo.build("perceptron", 4)
    wanted = truth.clipped_mean(truth.classifier_gradients(model, x, y), 0.1)
    original = torch.autograd._engine_run_backward

    def patch():
        inner = torch.autograd._engine_run_backward
        torch.autograd._engine_run_backward = lambda *a, **k: calls.append(1) or inner(*a, **k)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", original)
    for first in (True, False):
        if first and theirs == "before":
            patch()
        _, clipper = truth.attached(model, 0.1)
        if first and theirs == "after":
            patch()
        model.zero_grad()
        calls.clear()
        F.cross_entropy(model(x), y).backward()
        truth.assert_gradients(model, wanted)
        assert calls
        clipper.detach()
        assert torch.autograd._engine_run_backward is not original


def test_forwards_that_overlap_leave_the_compiler_on():
    entered, may_leave = threading.Barrier(2), [threading.Event(), threading.Event()]

    def forward(m, x, turn):
        entered.wait(10)
        may_leave[turn].wait(10)
        return m.net(x)

    models = [zoo.Bare(forward, net=zoo.square()) for _ in range(2)]
    threads = []
    for turn, model in enumerate(models):
        truth.attached(model)
        threads.append(threading.Thread(target=model, args=(zoo.vectors(2), turn)))
        threads[-1].start()
    for event, thread in zip(may_leave, threads, strict=True):
        event.set()
        thread.join()
    graphs = []
    torch.compile(lambda x: x.sin() + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(2))
    assert graphs


def test_an_input_looks_plain_inside_the_forward_and_is_so_after_it():
    kept = []

    def forward(m, x):
        kept.extend([x * 2, copy.deepcopy(x), pickle.loads(pickle.dumps(x))])
        assert repr(x).startswith("tensor(")
        raise KeyError

    model, x = zoo.Bare(forward, net=zoo.square()), zoo.vectors(2)
    truth.attached(model)
    with pytest.raises(KeyError):
        model(x)
    assert {type(each) for each in [x, *kept]} == {torch.Tensor}


def test_a_declaration_ends_with_its_model():
    model, x = zoo.square(), zoo.vectors(2)
    truth.attached(model)[1].declare_batch(x)
    del model
    gc.collect()
    assert type(x) is torch.Tensor


def test_a_declaration_may_follow_work_outside_the_forward():
    model, x = zoo.Bare(None, net=zoo.square()), zoo.sequences(zoo.LENGTH)
    grads = truth.gradients_of(model, model.net(x).square().mean((1, 2)))

    def loss(clipper):
        result = model.net(x).square().mean()
        clipper.declare_batch(x)
        return result

    truth.check_backward(model, grads, loss)


def test_an_input_of_a_subclass_keeps_its_own_behaviour():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    model, x, y = zoo.build("conv2d", 3)
    grads, images = truth.classifier_gradients(model, x, y), tv_tensors.Image(x)
    truth.check_backward(model, grads, lambda _: F.cross_entropy(model(images), y))
    assert type(images.detach()) is type(images) is tv_tensors.Image


@pytest.mark.parametrize("how", ["deep", "listed"])
def test_a_scaled_loss_is_refused_wherever_it_lies(how):
    model, x, y = zoo.build("perceptron", 4)
    truth.attached(model)
    scaler, loss = torch.amp.GradScaler("cpu"), F.cross_entropy(model(x), y)
    loss = sum(scaler.scale([loss, loss])) if how == "listed" else scaler.scale(loss)
    with pytest.raises(nk.ClippingError, match="scaler"):
        ((loss / 2 + 1).clone() * 3 - 1).view(1).sum().backward()


def test_a_rename_in_torch_is_named_at_attach(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_get_sequence_nr")
    required.check_torch.cache_clear()
    with pytest.raises(nk.ClippingError, match=r"torch\.autograd\._get_sequence_nr"):
        truth.attached(zoo.square())


def test_a_rename_in_torch_does_not_break_the_search():
    script = (
        "import torch, torch.utils.checkpoint\n"
        "del torch.autograd._engine_run_backward, torch._C._functions.AccumulateGrad\n"
        "del torch.utils.checkpoint._Holder, torch._C._DisableAutocast\n"
        "import ndsgd_kernels as nk\n"
        "assert nk.knn(torch.arange(3.0)[:, None] ** 2, 1)[1].tolist() == [[1], [0], [1]]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
