import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.integrations import runs

hf = pytest.importorskip("transformers")
from ndsgd_kernels.integrations.huggingface import D2LCallback, LIDCallback, NDSGDCallback  # noqa: E402


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = runs.perceptron()

    def forward(self, x, labels=None):
        logits = self.net(x)
        loss = {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        return loss | {"logits": logits}


def rows_of(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def points(count):
    x, y = runs.points(count)
    return Classifier(), rows_of(x=x, labels=y)


def each_alone(samples):
    def losses(twin, rows):
        batches = ({k: runs.truth.wide(v)[None] for k, v in samples[i].items()} for i in rows)
        return [twin(**batch)["loss"] for batch in batches]

    return losses


def perceptron(count):
    """The Trainer divides its loss by the number of batches."""
    model, samples = points(count)
    return model, samples, each_alone(samples)


def distilbert(count):
    """It takes the Group's number of labels, and ignores it."""
    torch.manual_seed(0)
    dropouts = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    config = hf.DistilBertConfig(
        vocab_size=20,
        dim=8,
        n_layers=1,
        n_heads=2,
        hidden_dim=8,
        max_position_embeddings=6,
        initializer_range=0.5,
        **dropouts,
    )
    samples = rows_of(input_ids=torch.randint(1, 20, (count, 6)), labels=torch.randint(2, (count,)))
    return hf.DistilBertForSequenceClassification(config), samples, each_alone(samples)


def gpt2(count):
    """It divides by the Group's number of labels, of which each sample has a different share."""
    torch.manual_seed(0)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = hf.GPT2Config(
        vocab_size=20,
        n_positions=6,
        n_embd=8,
        n_layer=1,
        n_head=2,
        initializer_range=0.5,
        bos_token_id=0,
        eos_token_id=0,
        **dropouts,
    )
    ids = torch.randint(20, (count, 6))
    labels = ids.masked_fill(torch.arange(6) > torch.randint(1, 6, (count, 1)), -100)

    def losses(twin, rows):
        targets = labels[rows, 1:]
        tokens = F.cross_entropy(twin(ids[rows]).logits[:, :-1].mT, targets, reduction="none")
        return len(rows) * tokens.sum(1) / targets.ne(-100).sum()

    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or the Trainer also counts each sample's first label
    return model, rows_of(input_ids=ids, labels=labels), losses


def make_trainer(model, samples, folder, kind=hf.Trainer, loss=None, **options):
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": runs.RATE,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    arguments = hf.TrainingArguments(folder, **defaults | options)
    return kind(model, arguments, train_dataset=samples, compute_loss_func=loss)


def check_update(case, folder, count=11, group_size=8, **options):
    model, samples, losses = case(count)
    bound, wanted = runs.expected(model, losses, count, group_size)
    trainer = make_trainer(model, samples, folder, **options)
    trainer.add_callback(NDSGDCallback(trainer, bound, 0.0))
    trainer.train()
    runs.assert_weights(model, wanted)
    return trainer


@pytest.mark.parametrize("case", [perceptron, distilbert, gpt2])
@pytest.mark.parametrize("batches", [1, 4])
def test_the_update_is_the_clipped_mean_of_each_group(case, batches, tmp_path):
    trainer = check_update(case, tmp_path, 11, 2 * batches, gradient_accumulation_steps=batches)
    assert trainer.args.max_grad_norm == 1
    assert "forward" not in vars(trainer.model)


def mean_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs["logits"], labels)


def counted_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs["logits"], labels, reduction="sum") / num_items_in_batch


class OwnLoss(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs)["loss"]


@pytest.mark.parametrize(
    "options",
    [
        {"loss": mean_loss},
        {"loss": counted_loss},
        {"kind": OwnLoss},
        {"activation_checkpointing": True},
    ],
    ids=["mean", "counted", "subclass", "checkpointing"],
)
def test_the_users_own_ways_to_the_loss(options, tmp_path):
    check_update(distilbert, tmp_path, **options)


def test_a_chosen_bound_on_the_mean_gradient_stays(tmp_path):
    trainer = make_trainer(*points(8), tmp_path, max_grad_norm=0.01)
    start = runs.weights(trainer.model)
    trainer.add_callback(NDSGDCallback(trainer, 1.0, 0.0))
    trainer.train()
    assert (runs.weights(trainer.model) - start).norm() == pytest.approx(0.01 * runs.RATE, 1e-3)


def noisy_run(folder, scaler=None, checkpoint=None, seed=1, **options):
    trainer = make_trainer(*points(11), folder, **options)
    if scaler:  # Accelerate makes one on a GPU only
        trainer.accelerator.scaler = scaler
    trainer.add_callback(NDSGDCallback(trainer, 2.0, 0.1, seed=seed))
    trainer.train(resume_from_checkpoint=checkpoint)
    return runs.weights(trainer.model)


def test_a_grad_scaler_changes_nothing(tmp_path):
    scaled = noisy_run(tmp_path, torch.amp.GradScaler("cpu", growth_interval=1))
    torch.testing.assert_close(scaled, noisy_run(tmp_path))


def test_the_noise_resumes_from_a_checkpoint(tmp_path):
    options = {"num_train_epochs": 2, "restore_callback_states_from_checkpoint": True}
    whole = noisy_run(tmp_path, save_strategy="steps", save_steps=1, **options)
    resumed = noisy_run(tmp_path, checkpoint=str(tmp_path / "checkpoint-1"), seed=2, **options)
    assert torch.equal(resumed, whole)


def test_a_failed_run_leaves_the_trainer_plain(tmp_path):
    trainer = make_trainer(*points(4), tmp_path, loss=lambda *_, **__: 1 / 0)
    trainer.add_callback(NDSGDCallback(trainer, 1.0, 0.0))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert trainer.args.max_grad_norm == 1
    assert "forward" not in vars(trainer.model)


def test_d2l_equals_a_plain_loop_and_resumes(monkeypatch, tmp_path):
    options = runs.turn_at_the_third_epoch(monkeypatch)
    plain, wanted = runs.plain_d2l_run(*runs.points(23), 8, 5, options)
    saves = {"save_strategy": "steps", "save_steps": 3}
    for checkpoint in (None, str(tmp_path / "checkpoint-6")):
        model, samples = points(23)
        trainer = make_trainer(
            model, samples, tmp_path, num_train_epochs=5, max_grad_norm=0, **saves
        )
        trainer.optimizer = torch.optim.SGD(model.parameters(), runs.RATE, momentum=0.5)
        trainer.add_callback(callback := D2LCallback(trainer, "net.1", **options))
        trainer.train(checkpoint)
        assert callback.d2l.turning_point == 3
        assert callback.d2l.lids == pytest.approx(plain.lids, rel=1e-3)
        runs.assert_weights(model, wanted, 1e-4)
        assert trainer.compute_loss_func is None


def test_d2l_and_ndsgd_combine(tmp_path):
    model, samples, losses = distilbert(11)
    bound, wanted = runs.expected(model, losses, 11, 8)
    trainer = make_trainer(model, samples, tmp_path)
    trainer.add_callback(NDSGDCallback(trainer, bound, 0.0))
    trainer.add_callback(callback := D2LCallback(trainer, "pre_classifier"))
    trainer.train()
    runs.assert_weights(model, wanted)
    assert len(callback.d2l.lids) == 1


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (distilbert, {"loss": mean_loss}, "base_loss"),
        (distilbert, {"label_smoothing_factor": 0.1}, "base_loss"),
        (distilbert, {"kind": OwnLoss}, "must call compute_loss_func"),
        (gpt2, {}, "samples, classes"),
    ],
)
def test_d2l_refuses_a_loss_that_it_cannot_replace(case, options, message, tmp_path):
    model, samples, _ = case(4)
    trainer = make_trainer(model, samples, tmp_path, **options)
    trainer.add_callback(D2LCallback(trainer, model.base_model))
    with pytest.raises(ValueError, match=message):
        trainer.train()


def test_the_monitor_logs_and_resumes(tmp_path):
    options = {"per_device_train_batch_size": 12, "save_strategy": "epoch", "logging_steps": 1}
    histories = []
    for checkpoint in (None, str(tmp_path / "checkpoint-1")):
        trainer = make_trainer(*points(12), tmp_path, num_train_epochs=3, **options)
        trainer.add_callback(callback := LIDCallback(trainer, "net.1", k=5))
        trainer.train(checkpoint)
        histories.append(callback.monitor.history["net.1"])
        assert [row["lid/net.1"] for row in trainer.state.log_history[:3]] == histories[-1]
    assert histories[0] == histories[1]
    assert histories[0][0] == pytest.approx(runs.first_lid(12))


def test_lora_with_evaluation_between_steps(tmp_path):
    peft = pytest.importorskip("peft")
    model, samples, losses = distilbert(11)
    lora = peft.LoraConfig(
        r=2, target_modules=["q_lin"], init_lora_weights=False, task_type="SEQ_CLS"
    )
    model = peft.get_peft_model(model, lora)
    bound, wanted = runs.expected(model, losses, 11, 8)
    trainer = make_trainer(model, samples, tmp_path, save_strategy="steps", save_steps=1)
    trainer.eval_dataset, trainer.args.eval_strategy, trainer.args.eval_steps = samples, "steps", 1
    trainer.add_callback(NDSGDCallback(trainer, bound, 0.0))
    trainer.train()
    runs.assert_weights(model, wanted)
    assert sum("eval_loss" in row for row in trainer.state.log_history) == 2
