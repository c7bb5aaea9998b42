"""Measurements that others published, and the work of each, counted as `estimate` counts it.

`published.csv` holds figures from huggingface/optimum-habana (Apache-2.0: its test baselines at 1d8504c and f0438ae,
and logs in its pull requests) and from Hugging Face's blog posts habana-gaudi-2-benchmark and habana-gaudi-2-bloom.
`held_out.csv` holds further baselines at 1d8504c, of families of models that the fit never sees. They only test it.
Run as a script under `estimate`, this file repeats the row whose number it is given.
"""

import copy
import csv
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as T
from diffusers.models.attention_processor import AttnProcessor
from lightning.pytorch import LightningModule, Trainer
from peft import LoraConfig, get_peft_model

from benchmarks.estimates import architectures
from lightning_hpu import GaudiConfig, HPUDeepSpeedStrategy, HPUFastDDPStrategy, SingleHPUStrategy
from lightning_hpu.utilities import quantize_to_fp8
from lightning_hpu_recipes.common.generation import KeyValueCache, cache_argument, keys_and_values
from lightning_hpu_recipes.llm import attention

_HEADS = {
    "classification": T.AutoModelForSequenceClassification,
    "question-answering": T.AutoModelForQuestionAnswering,
    "masked-lm": T.AutoModelForMaskedLM,
    "causal-lm": T.AutoModelForCausalLM,
    "summarization": T.AutoModelForSeq2SeqLM,
    "image-classification": T.AutoModelForImageClassification,
}


class Row(NamedTuple):
    origin: str
    model: str
    task: str
    card: str
    cards: int
    precision: str
    batch: int  # on each card in training, and on all in generation
    length: int  # tokens or pixels
    output: int  # tokens or denoising steps
    throughput: float  # samples, new tokens or images a second, on all cards
    lora_rank: int
    zero_stage: int
    activation_checkpointing: int
    accumulation: int
    fused_attention: int
    hpu_graphs: int
    preallocated_cache: int

    @property
    def seconds(self) -> float:
        if self.task.startswith("train"):
            return self.batch * max(1, self.accumulation) * self.cards / self.throughput
        return self.batch * (self.output if self.task == "generate/text" else 1) / self.throughput


def rows() -> list[Row]:
    return [*read("published.csv"), *read("held_out.csv")]


def read(table: str) -> list[Row]:
    with Path(__file__).with_name(table).open(encoding="utf-8") as file:
        records = list(csv.DictReader(file))
    return [Row(**{name: kind(record[name]) for name, kind in Row.__annotations__.items()}) for record in records]


class _Training(LightningModule):
    def __init__(self, row: Row) -> None:
        super().__init__()
        self.row = row

    def configure_model(self) -> None:
        row = self.row
        kind, config = _HEADS[row.task.removeprefix("train/")], architectures.CONFIGS[row.model]
        options = {} if row.fused_attention else {"attn_implementation": "eager"}
        dtype = torch.bfloat16 if row.precision in ("bf16", "fp8") else torch.float32
        self.model = kind.from_config(config, dtype=dtype, **options).train()
        if row.activation_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        if row.lora_rank:
            self.model = get_peft_model(self.model, LoraConfig(r=row.lora_rank, target_modules=["q_proj", "v_proj"]))

    def training_step(self, batch: dict[str, Any]) -> Any:
        return self.model(**batch).loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad])


def _train(row: Row) -> None:
    tokens, one = torch.full((row.batch, row.length), 5), torch.ones(row.batch, dtype=torch.long)
    batch = {
        "train/classification": {"input_ids": tokens, "labels": one},
        "train/question-answering": {"input_ids": tokens, "start_positions": one, "end_positions": one},
        "train/summarization": {"input_ids": tokens, "labels": tokens[:, : row.output].clone()},
        "train/image-classification": {"pixel_values": torch.empty(row.batch, 3, 224, 224), "labels": one},
    }.get(row.task, {"input_ids": tokens, "labels": tokens})
    fused = {} if row.zero_stage else {"use_fused_adam": True, "use_fused_clip_norm": True}
    switches = GaudiConfig(autocast_policy="vendor", **fused)
    if row.zero_stage:
        strategy: Any = HPUDeepSpeedStrategy(stage=row.zero_stage, gaudi_config=switches)
    else:
        strategy = (HPUFastDDPStrategy if row.cards > 1 else SingleHPUStrategy)(gaudi_config=switches)
    precision: Any = {"bf16": "bf16-true", "fp32": "32-true"}.get(row.precision, row.precision)
    options = {"accumulate_grad_batches": max(1, row.accumulation), "gradient_clip_val": 1}
    trainer = Trainer(accelerator="hpu", devices=row.cards, strategy=strategy, precision=precision, **options)
    trainer.fit(_Training(row), iter([batch] * 64))


class _Pass(LightningModule):
    """One card's share of one pass of generation: the `first`, or a later one."""

    def __init__(self, row: Row, first: bool) -> None:
        super().__init__()
        self.row, self.first = row, first

    def on_predict_start(self) -> None:
        row = self.row
        if row.task == "generate/image":
            self.pipeline = architectures.pipeline(row.model).to("hpu", torch.bfloat16)
            self.pipeline.unet.set_attn_processor(AttnProcessor())  # these runs did not fuse attention
            return
        config = copy.deepcopy(architectures.CONFIGS[row.model])
        if config.model_type == "llama":
            for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"):
                setattr(config, name, getattr(config, name) // row.cards)
        self.model = T.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        if row.precision == "fp8":
            quantize_to_fp8(self.model)
            for layer in self.model.modules():
                vars(layer)["_is_measuring"] = False
        self.model.to("hpu")
        # These runs hold their cache in FP8 too, which halves it.
        length = row.length + row.output // (1 if row.preallocated_cache else 2)
        self.window = length // (2 if row.precision == "fp8" else 1)
        self.cache, tokens = KeyValueCache(row.batch, 1, self.window), torch.ones(1, 1, dtype=torch.long, device="hpu")
        self.cache.admit(tokens[0] - 1, keys_and_values(self._run(tokens, T.DynamicCache())))

    def _run(self, tokens: Any, cache: Any, **inputs: Any) -> Any:
        self.model(tokens, **{cache_argument(self.model): cache}, logits_to_keep=1, **inputs).logits.argmax(-1)
        return cache

    def predict_step(self, _: Any) -> None:
        row = self.row
        if row.task == "generate/image":
            latents = torch.empty(2 * row.batch, 4, 64, 64, device="hpu", dtype=torch.bfloat16)
            if self.first:
                self.pipeline.vae.decode(latents[: row.batch])
            self.pipeline.unet(latents, 1, latents.new_empty(len(latents), 77, 768))
            return
        tokens = torch.ones(row.batch, row.length, dtype=torch.long, device="hpu")
        if self.first:
            self._run(tokens, T.DynamicCache())
            return
        cache, last = self.cache.for_step(tokens[:, :1], None, self.window, self.window - 1), tokens[:, :1]
        if self.model.config.model_type == "bloom":
            self._run(last, cache, attention_mask=tokens.new_ones(row.batch, self.window))
            return
        with attention.grouped(self.model):
            mask = tokens.new_zeros(row.batch, 1, 1, self.window, dtype=torch.bfloat16)
            self._run(last, cache, attention_mask=mask, position_ids=last)


if __name__ == "__main__":
    chosen = rows()[int(sys.argv[1])]
    if chosen.task.startswith("train"):
        _train(chosen)
    else:
        Trainer(accelerator="hpu", devices=1).predict(_Pass(chosen, sys.argv[2] == "first"), iter([0]))
