"""What each of test_ranks' two processes runs: three Groups of 8 samples, the last one short."""

import os
import sys

import pytest
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from ndsgd_kernels.integrations import huggingface, lightning
from tests.integrations import runs, test_accelerate, test_huggingface, test_lightning

COUNT, GROUP = 20, 8


def check_accelerate():
    test_accelerate.check_update(COUNT, GROUP, batches=2)


def check_huggingface(folder):
    tests = test_huggingface
    for case, options in [
        (tests.perceptron, {}),
        (tests.distilbert, {}),
        (tests.distilbert, {"kind": tests.OwnLoss}),
        (tests.distilbert, {"loss": tests.mean_loss}),
        (tests.distilbert, {"loss": tests.counted_loss, "average_tokens_across_devices": False}),
        (tests.gpt2, {}),
    ]:
        trainer = tests.check_update(
            case, folder, COUNT, GROUP, gradient_accumulation_steps=2, **options
        )
        assert trainer.args.world_size == 2


def check_lightning():
    bound, wanted = test_lightning.expected(COUNT, GROUP)
    module = test_lightning.Module()
    fit_on_ranks(module, lightning.NDSGDCallback(bound, 0.0))
    runs.assert_weights(module, wanted)


def fit_on_ranks(module, callback, **options):
    options |= {"accumulate_grad_batches": 2, "strategy": "ddp", "devices": 2}
    sampler = DistributedSampler(range(COUNT), shuffle=False)
    test_lightning.fit(module, callback, COUNT, sampler=sampler, **options)


def check_that_d2l_decides_once(folder, options):
    first = lightning.D2LCallback("net.1", **options)
    fit_on_ranks(test_lightning.WithForward(first.loss), first, max_epochs=4)
    trainer = test_huggingface.make_trainer(
        *test_huggingface.points(COUNT), folder, num_train_epochs=4
    )
    trainer.add_callback(second := huggingface.D2LCallback(trainer, "net.1", **options))
    trainer.train()
    for d2l in (first.d2l, second.d2l):
        results = [None, None]
        dist.all_gather_object(results, (d2l.lids, d2l.alpha, runs.weights(d2l.model).tolist()))
        assert results[0] == results[1]
        assert d2l.turning_point == 3


if __name__ == "__main__":
    check_accelerate()
    check_huggingface(sys.argv[1])
    check_lightning()
    check_that_d2l_decides_once(sys.argv[1], runs.turn_at_the_third_epoch(pytest.MonkeyPatch()))
    dist.barrier()
    dist.destroy_process_group()
    # The frameworks keep the group alive, and its threads can abort the interpreter's shutdown.
    os._exit(0)
