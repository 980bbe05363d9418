"""TRL's and sentence-transformers' trainers at their defaults, with only the callback added.

The truth is the same trainer's plain gradient for one example at a time.
"""

import pytest
import torch

import ndsgd_kernels as nk
from ndsgd_kernels.clipping.execution.rules import fused_head
from tests.clipping import truth

hf = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")
st = pytest.importorskip("sentence_transformers")
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from ndsgd_kernels.integrations.huggingface import NDSGDCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
TEXTS = ["a b c d e", "f g", "h i j k", "l m n a b c", "d e f", "g h i j k l m", "n a", "b c d"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"vocab_size": len(WORDS), "num_hidden_layers": 2, "initializer_range": 0.3}
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant"}
ONE_STEP |= {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "bf16": False}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def llama(kind=hf.LlamaForCausalLM, **options):
    return kind(hf.LlamaConfig(**SIZES, pad_token_id=0, eos_token_id=1, **options))


def one_by_one(trainer, examples):
    parameters = truth.trainable(trainer.model.train())
    losses = (trainer.compute_loss(trainer.model, trainer.data_collator([e])) for e in examples)
    rows = [torch.autograd.grad(x, [*parameters.values()], materialize_grads=True) for x in losses]
    return {name: torch.stack(each) for name, *each in zip(parameters, *rows, strict=True)}


def check_step(trainer, grads, tolerance=2e-4):
    """One step of the trainer is the clipped mean of `grads`, whose order may be shuffled."""
    norms, parameters = truth.norms_of(grads), truth.trainable(trainer.model)
    before = {name: each.detach().clone() for name, each in parameters.items()}
    bound = 0.9 * norms.median().item()
    trainer.add_callback(callback := NDSGDCallback(trainer, bound, 0.0))
    trainer.train()
    if trainer.args.gradient_accumulation_steps == 1:
        got = callback.clipper.norms.sort().values
        torch.testing.assert_close(got, norms.sort().values, rtol=tolerance, atol=0)
    for name, each in parameters.items():
        each.grad = before[name] - each.detach()
    truth.assert_gradients(trainer.model, truth.clipped_mean(grads, bound), 10 * tolerance)
    return callback.clipper.report()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora": True},
        {"tied": True, "gradient_checkpointing": False, "logits": 1},
        {"padding_free": True, "max_length": None, "attention": "eager", "logits": 1},
        {"packing": True, "max_length": 16, "lora": True},
        {"packing": True, "max_length": 16, "tied": True, "pad_to_multiple_of": 64},
        {"padding_free": True, "max_length": None, "gradient_accumulation_steps": 2}
        | {"per_device_train_batch_size": 4},
    ],
    ids=str,
)
def test_supervised_fine_tuning(options, tmp_path, monkeypatch):
    options = dict(options)
    monkeypatch.setattr(fused_head, "BLOCK_ELEMENTS", options.pop("logits", 1 << 24))
    lora = peft.LoraConfig(init_lora_weights=False) if options.pop("lora", False) else None
    model = llama(
        tie_word_embeddings=options.pop("tied", False),
        attn_implementation=options.pop("attention", "sdpa"),
    )
    data, words = datasets.Dataset.from_dict({"text": TEXTS}), tokenizer()
    config = trl.SFTConfig(tmp_path, **ONE_STEP | options)
    trainer = trl.SFTTrainer(model, config, None, data, processing_class=words, peft_config=lora)
    documents = [{"input_ids": words(f"{text} <end>").input_ids} for text in TEXTS]
    grads = one_by_one(trainer, documents)
    # The batch's loss is a mean over its tokens, of which each document has its share.
    tokens = torch.tensor([len(each["input_ids"]) - 1 for each in documents])
    shares = len(tokens) * tokens / tokens.sum()
    grads = {name: (each.movedim(0, -1) * shares).movedim(-1, 0) for name, each in grads.items()}
    assert not any("general" in rule for rule in check_step(trainer, grads).values())


def preferences():
    columns = {"prompt": TEXTS[:4], "chosen": TEXTS[2:6], "rejected": TEXTS[4:]}
    return datasets.Dataset.from_dict({k: [f" {x}" for x in v] for k, v in columns.items()})


@pytest.mark.parametrize("steps", [1, 2])
def test_direct_preference_optimization(steps, tmp_path):
    sizes = {"gradient_accumulation_steps": steps, "per_device_train_batch_size": 4 // steps}
    config = trl.DPOConfig(tmp_path, **ONE_STEP | sizes)
    trainer = trl.DPOTrainer(
        llama(), llama(), config, train_dataset=preferences(), processing_class=tokenizer()
    )
    check_step(trainer, one_by_one(trainer, trainer.train_dataset))


def test_reward_modelling(tmp_path):
    model = llama(hf.LlamaForSequenceClassification, num_labels=1)
    config = trl.RewardConfig(tmp_path, **ONE_STEP)
    trainer = trl.RewardTrainer(model, config, None, preferences(), processing_class=tokenizer())
    check_step(trainer, one_by_one(trainer, trainer.train_dataset))


def sentence_trainer(loss, folder):
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    hf.BertModel(hf.BertConfig(**SIZES, **dropouts, max_position_embeddings=16)).save_pretrained(
        folder
    )
    tokenizer().save_pretrained(folder)
    model = st.SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    columns = {"anchor": TEXTS[:4], "positive": TEXTS[2:6], "negative": TEXTS[4:]}
    return st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(folder, **ONE_STEP),
        datasets.Dataset.from_dict(columns),
        loss=getattr(st.sentence_transformer.losses, loss)(model),
    )


def test_a_triplet_is_one_sample(tmp_path):
    trainer = sentence_trainer("TripletLoss", tmp_path)
    check_step(trainer, one_by_one(trainer, trainer.train_dataset))


def test_in_batch_negatives_flow_through_each_rows_own_embeddings(tmp_path):
    trainer = sentence_trainer("MultipleNegativesRankingLoss", tmp_path)
    columns, _ = trainer.collect_features(trainer.data_collator(list(trainer.train_dataset)))
    embeddings = [trainer.model.train()(each)["sentence_embedding"] for each in columns]
    slopes = torch.autograd.grad(
        trainer.loss.compute_loss_from_embeddings(embeddings, None), embeddings, retain_graph=True
    )
    shares = 4 * sum((e * slope).sum(1) for e, slope in zip(embeddings, slopes, strict=True))
    check_step(trainer, truth.gradients_of(trainer.model, shares))


def test_a_cached_loss_is_refused(tmp_path):
    trainer = sentence_trainer("CachedMultipleNegativesRankingLoss", tmp_path)
    trainer.add_callback(NDSGDCallback(trainer, float("inf"), 0.0))
    with pytest.raises(nk.ClippingError, match="GradCache"):
        trainer.train()
