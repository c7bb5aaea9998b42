"""Tiny BERT and T5 set-ups in the current folder, and ways to run them."""

import json
import os
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

from lightning_hpu_recipes.bert import BertDataModule, BertModule
from lightning_hpu_recipes.bert.tokenizer import from_vocabulary
from lightning_hpu_recipes.common.cli import RecipeCLI
from lightning_hpu_recipes.t5 import T5DataModule, T5Module

WORDS = [f"w{number}" for number in range(40)]
CLASSES = {"bert": (BertModule, BertDataModule), "t5": (T5Module, T5DataModule)}
MODEL_OPTIONS = {"bert": {}, "t5": {"max_new_tokens": 6}}
DATA_OPTIONS = {"bert": {"max_length": 24}, "t5": {"prefix": "w0 "}}


def make_model(recipe, dropout=0.0, positions=32):
    torch.manual_seed(0)
    if recipe == "bert":
        tokenizer = from_vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        model = BertForMaskedLM(
            BertConfig(vocab_size=len(tokenizer), max_position_embeddings=positions, **sizes, **drops)
        )
    else:
        words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}, "<unk>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "initializer_factor": 2.0}
        config = T5Config(vocab_size=len(tokenizer), dropout_rate=dropout, decoder_start_token_id=0, **sizes)
        model = T5ForConditionalGeneration(config)
    model.save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    return model, tokenizer


def make_data(recipe, count, name="train.jsonl"):
    """`count` samples with very unequal numbers of labels."""
    draw = random.Random(name)

    def words(number):
        return " ".join(draw.choices(WORDS, k=number))

    if recipe == "bert":
        rows = [{"text": words(22 * (count - 1) + 3)}]
    else:
        rows = [{"text": words(draw.randint(2, 30)), "summary": words(draw.choice([1, 2, 14]))} for _ in range(count)]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def build(recipe, batch_size=4, model=None, **data):
    module_class, data_class = CLASSES[recipe]
    data = {"train_file": "train.jsonl", "hold_out": 0, **DATA_OPTIONS[recipe], **data}
    module = module_class("tiny", learning_rate=1e-2, **MODEL_OPTIONS[recipe] | (model or {}))
    return module, data_class(batch_size=batch_size, **data)


def arguments(recipe, *more, accelerator="cpu"):
    options = {f"model.{name}": value for name, value in MODEL_OPTIONS[recipe].items()}
    options |= {f"data.{name}": value for name, value in DATA_OPTIONS[recipe].items()}
    options |= {"model.model_name_or_path": "tiny", "model.learning_rate": 1e-2, "data.batch_size": 2}
    options |= {"trainer.accelerator": accelerator, "trainer.devices": os.environ.get("WORLD_SIZE", 1)}
    return [*(f"--{name}={value}" for name, value in options.items()), *more]


def run(recipe, *words):
    """The recipe's command line, in this process."""
    before, sys.argv = sys.argv, [recipe, *map(str, words)]
    try:
        return RecipeCLI(*CLASSES[recipe])
    finally:
        sys.argv = before


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def predictions(folder):
    return [json.loads(line) for line in Path(folder, "predictions.jsonl").read_text("utf-8").splitlines()]


def weights(folder):
    return load_file(Path(folder, "model", "model.safetensors"))
