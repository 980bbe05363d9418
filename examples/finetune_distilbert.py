"""Fine-tunes pretrained DistilBERT on labels of which a share is made wrong.

    python examples/finetune_distilbert.py FOLDER --method ndsgd --lora

FOLDER holds train/CLASS/*.txt and test/CLASS/*.txt, such as 20 Newsgroups. The model is
downloaded, and --lora needs peft. The defaults take a few minutes on one CPU core.
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import ndsgd_kernels as nk
from ndsgd_kernels.integrations.huggingface import NDSGDCallback

MODEL = "distilbert/distilbert-base-uncased"
GROUP = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--method", choices=["ce", "ndsgd"], default="ndsgd")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--classes", nargs="+", help="all by default")
parser.add_argument("--samples", type=int, default=640, help="from each of train and test")
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--wrong", type=float, default=0.4, help="the share of labels to move")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

set_seed(options.seed)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
classes = options.classes or sorted(p.name for p in options.folder.glob("train/*/"))


def without_headers(post):
    """A post's subject and body: its other headers would fill a short sequence."""
    headers, _, body = post.partition("\n\n")
    if "Subject: " not in headers:
        return post
    return headers.partition("Subject: ")[2].partition("\n")[0] + "\n" + body


def read(split):
    files = [file for name in classes for file in sorted((options.folder / split / name).iterdir())]
    files = [files[row] for row in torch.randperm(len(files))[: options.samples]]
    texts = [without_headers(file.read_text(errors="replace")) for file in files]
    encoded = tokenizer(texts, truncation=True, padding=True, max_length=options.tokens)
    return encoded, torch.tensor([classes.index(file.parent.name) for file in files])


def samples(encoded, labels):
    rows = zip(encoded["input_ids"], encoded["attention_mask"], labels.tolist(), strict=True)
    return [{"input_ids": ids, "attention_mask": mask, "labels": y} for ids, mask, y in rows]


(train, true_labels), (test, test_labels) = read("train"), read("test")
labels = nk.corrupt_labels(true_labels, nk.noise_matrix("symmetric", len(classes), options.wrong))

model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(classes))
if options.lora:
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["q_lin", "v_lin"])
    model = get_peft_model(model, lora)

arguments = TrainingArguments(
    tempfile.gettempdir(),
    per_device_train_batch_size=GROUP,
    per_device_eval_batch_size=GROUP,
    num_train_epochs=options.epochs,
    learning_rate=1e-3 if options.lora else 1e-4,
    bf16=options.bf16,
    use_cpu=not torch.cuda.is_available(),
    save_strategy="no",
    logging_strategy="epoch",
    disable_tqdm=True,
    seed=options.seed,
)
trainer = Trainer(model, arguments, train_dataset=samples(train, labels))
if options.method == "ndsgd":
    # On the mean gradient of P parameters the noise has norm σ·√(P/G). Here that is half of C.
    parameters = sum(p.numel() for p in model.parameters() if p.requires_grad)
    sigma = 0.5 * math.sqrt(GROUP / parameters)
    print(f"sigma {sigma:.2g} on {parameters:,} parameters")
    trainer.add_callback(NDSGDCallback(trainer, max_grad_norm=1.0, sigma=sigma))
trainer.train()


def agreement(dataset):
    result = trainer.predict(dataset)
    return (result.predictions.argmax(1) == result.label_ids).mean()


print(f"test accuracy {agreement(samples(test, test_labels)):.1%}")
pairs = zip(samples(train, labels), labels != true_labels, strict=True)
if mislabelled := [sample for sample, is_wrong in pairs if is_wrong]:
    print(f"wrong labels learnt {agreement(mislabelled):.1%}")
