"""NDSGD, D2L and the LID monitor in the Trainer: python examples/huggingface_trainer.py"""

import torch
from transformers import (
    DistilBertConfig,
    DistilBertForSequenceClassification,
    Trainer,
    TrainingArguments,
)

from ndsgd_kernels.integrations.huggingface import D2LCallback, LIDCallback, NDSGDCallback

config = DistilBertConfig(vocab_size=16, dim=32, hidden_dim=64, n_layers=1, n_heads=2, num_labels=4)
model = DistilBertForSequenceClassification(config)
samples = [{"input_ids": ids, "labels": ids[0] % 4} for ids in torch.randint(1, 16, (512, 8))]

arguments = TrainingArguments(
    "runs/huggingface",
    num_train_epochs=5,
    learning_rate=0.01,
    per_device_train_batch_size=32,
    gradient_accumulation_steps=2,
    logging_strategy="epoch",
    save_strategy="no",
)
trainer = Trainer(model, arguments, train_dataset=samples)

# Each of the three works without the others.
trainer.add_callback(NDSGDCallback(trainer, max_grad_norm=1.0, sigma=0.01))
trainer.add_callback(D2LCallback(trainer, "pre_classifier"))
trainer.add_callback(LIDCallback(trainer, ["pre_classifier"]))

trainer.train()
result = trainer.predict(samples)
print(f"accuracy {(result.predictions.argmax(1) == result.label_ids).mean():.2f}")
