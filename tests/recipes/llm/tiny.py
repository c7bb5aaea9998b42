"""Tiny causal models, Transformers' own generation, and the command line."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoModelForCausalLM,
    BloomConfig,
    GPT2Config,
    LlamaConfig,
    MixtralConfig,
    PreTrainedTokenizerFast,
)

from lightning_hpu_recipes.llm import LLMDataModule, LLMModule
from lightning_hpu_recipes.llm.cli import LLMCLI

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = [f"w{number}" for number in range(21)]
END = 2
_SHARED = {"vocab_size": 24, "initializer_range": 0.4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": END}
_LLAMA = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
_CONFIGS = {
    "llama": (LlamaConfig, {**_LLAMA, "max_position_embeddings": 160}),
    "mixtral": (MixtralConfig, {**_LLAMA, "max_position_embeddings": 160}),
    "bloom": (BloomConfig, {"hidden_size": 24, "n_head": 6}),
    "gpt2": (GPT2Config, {"n_embd": 16, "n_head": 2, "n_positions": 50}),
}


def model(kind="llama", seed=0, **sizes):
    """With a vocabulary so small that rows end by themselves, at different steps."""
    torch.manual_seed(seed)
    config_class, defaults = _CONFIGS[kind]
    config = config_class(**{"num_hidden_layers": 2, "tie_word_embeddings": False, **_SHARED, **defaults, **sizes})
    return AutoModelForCausalLM.from_config(config).eval()


def save(kind="llama", **sizes):
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["<unk>", "<s>", "</s>", *WORDS])}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained("tiny")
    (saved := model(kind, **sizes)).save_pretrained("tiny")
    return saved, tokenizer


def prompts(lengths, seed=0):
    draw = random.Random(seed)
    return [draw.choices(range(3, 24), k=length) for length in lengths]


def write_texts(name, column, count, longest=20):
    draw = random.Random(name)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(1, longest))) for _ in range(count)]
    Path(name).write_text("".join(json.dumps({column: text}) + "\n" for text in texts))
    return texts


def generate(model, prompt, max_new_tokens, **settings):
    """What Transformers makes of one prompt alone."""
    tokens = torch.tensor([prompt])
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=max_new_tokens, **settings)
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def log_probabilities(model, prompt, tokens):
    """What one plain forward pass gives each of the tokens after the prompt."""
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(1)[range(len(tokens)), tokens].tolist()


def described(model, tokenizer, prompt, tokens):
    return {
        "prediction": tokenizer.decode(tokens, skip_special_tokens=True),
        "new_tokens": len(tokens),
        "log_probability": pytest.approx(sum(log_probabilities(model, prompt, tokens)), abs=1e-3),
    }


def records(model, tokenizer, texts, max_new_tokens, **settings):
    return [
        {"prompt": text, **described(model, tokenizer, prompt, generate(model, prompt, max_new_tokens, **settings))}
        for text, prompt in zip(texts, map(tokenizer.encode, texts), strict=True)
    ]


def run(command, *words, accelerator="cpu", folder="out"):
    devices = os.environ.get("WORLD_SIZE", 1)
    shared = "--model.model_name_or_path=tiny", f"--trainer.accelerator={accelerator}", f"--trainer.devices={devices}"
    before, sys.argv = sys.argv, ["llm", command, *shared, f"--output_dir={folder}", "--trainer.logger=false", *words]
    try:
        return LLMCLI(LLMModule, LLMDataModule)
    finally:
        sys.argv = before
