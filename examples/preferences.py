"""DPO on preferences of which 30% are flipped: python examples/preferences.py

The good answer repeats the prompt's word. The callback makes each pair one sample.
"""

import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

from ndsgd_kernels.integrations.huggingface import NDSGDCallback

WORDS = ["<pad>", "<end>", *"abcdef"]
vocabulary = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<end>"
)

random.seed(0)
pairs = []
for _ in range(512):
    prompt, other = random.sample(WORDS[2:], 2)
    chosen, rejected = (other, prompt) if random.random() < 0.3 else (prompt, other)
    pairs.append({"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"})


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes))


arguments = DPOConfig(
    "runs/preferences",
    num_train_epochs=2,
    learning_rate=0.01,
    per_device_train_batch_size=32,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
)
trainer = DPOTrainer(
    tiny_llama(),
    tiny_llama(),  # the reference
    arguments,
    train_dataset=Dataset.from_list(pairs),
    processing_class=tokenizer,
)
trainer.add_callback(NDSGDCallback(trainer))
trainer.train()

prompts = torch.arange(2, len(WORDS), device=trainer.model.device)
logits = trainer.model(prompts[:, None]).logits[:, 0, 2:]
wins = (logits.diagonal()[:, None] > logits).sum() / (len(prompts) * (len(prompts) - 1))
print(f"accuracy {wins:.2f} on the true preferences")
