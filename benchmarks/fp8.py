"""What FP8 costs in quality, on the emulated card. Nothing here is timed."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer, seed_everything
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import lightning_hpu
from lightning_hpu._core.layers import linear
from lightning_hpu._core.layers.fp8_weights import FP8Linear
from lightning_hpu.utilities import quantize_to_fp8

from .harness import Result
from .training import QUIET

_STEPS = 500
_SMOL = "HuggingFaceTB/SmolLM2-135M"


def run(device: str) -> Iterator[Result]:
    if device == "cpu":
        lightning_hpu.emulate()
    elif device != "hpu":
        return
    with torch.device("meta"):
        large = AutoModelForCausalLM.from_config(LlamaConfig())
    total = sum(part.weight.numel() for part in large.modules() if isinstance(part, torch.nn.Linear))
    share = sum(layer.weight.numel() for layer in linear.choose(large).values()) / total
    yield Result("FP8: share of the linear FLOPs of Llama 2 7B", [share], at_least=0.9)
    yield from _generation()
    for name, build in (("a small Llama", _llama), ("BERT's demo", _bert)):
        gain = _gain(build, "fp8") / _gain(build, "bf16-mixed")
        yield Result(f"FP8: held-out loss gained in {_STEPS} steps of {name}, over bf16's", [gain], at_least=0.97)


@torch.no_grad()
def _generation() -> Iterator[Result]:
    from lightning_hpu_recipes.common.data import examples

    text = "\n\n".join(itertools.islice(examples.paragraphs(), 800))
    rows = AutoTokenizer.from_pretrained(_SMOL)(text, return_tensors="pt").input_ids[0].unfold(0, 256, 256).to("hpu")
    held_out = rows[-16:]

    def perplexity(model: Any) -> float:
        return math.exp(sum(model(row[None], labels=row[None]).loss.item() for row in held_out) / len(held_out))

    wide, short = (AutoModelForCausalLM.from_pretrained(_SMOL, dtype=torch.bfloat16) for _ in range(2))
    quantize_to_fp8(short)
    ratio = perplexity(short) / perplexity(wide.to("hpu"))
    yield Result("FP8 weights: perplexity of SmolLM2-135M, over bf16's", [ratio], at_most=1.05)
    layers = [part for part in short.modules() if isinstance(part, FP8Linear)]
    size = sum(buffer.nbytes for layer in layers for buffer in layer.buffers())
    ratio = size / sum(2 * layer.weight.numel() for layer in layers)
    yield Result("FP8 weights: size of the converted layers, over bf16's", [ratio], at_most=0.52)


def _gain(build: Any, precision: str) -> float:
    seed_everything(42, verbose=False)
    module, data = build()
    options = {"max_steps": _STEPS, "gradient_clip_val": 1.0, "check_val_every_n_epoch": _STEPS}
    trainer = Trainer(accelerator="hpu", devices=1, precision=precision, **options, **QUIET)
    (before,) = trainer.validate(module, data, verbose=False)
    trainer.fit(module, data)
    (after,) = trainer.validate(module, data, verbose=False)
    return before["val_loss"] - after["val_loss"]


def _bert() -> tuple[Any, Any]:
    from pathlib import Path

    from lightning_hpu_recipes import bert
    from lightning_hpu_recipes.common.cli.presets import read_presets

    options = read_presets(Path(bert.__file__).with_name("presets.yaml"))["demo"].options
    model, data = (
        {name.partition(".")[2]: value for name, value in options.items() if name.startswith(part)}
        for part in ("model.", "data.")
    )
    return bert.BertModule(**model), bert.BertDataModule(**data)


def _llama() -> tuple[Any, Any]:
    from lightning_hpu_recipes.llm import LLMDataModule, LLMModule

    class Small(LLMModule):
        def build_model(self) -> Any:
            sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
            return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=49152, **sizes))

    return Small(_SMOL, learning_rate=2e-3, warmup_steps=20), LLMDataModule(max_length=64, batch_size=4)
