"""Hugging Face's models in the loops of their tutorials, as a script for `estimate`. Lightning only hosts the loop."""

import sys
from typing import Any

import torch
import transformers as T
from lightning.pytorch import LightningModule, Trainer

from benchmarks.estimates import architectures
from lightning_hpu import HPUDDPStrategy


class Training(LightningModule):
    def __init__(self, kind: Any, name: str, *, is_checkpointed: bool = False) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = kind.from_config(architectures.CONFIGS[name]).train()
        if is_checkpointed:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def training_step(self, batch: dict[str, Any]) -> None:
        optimizer: Any = self.optimizers()
        self.manual_backward(self.model(**batch).loss)
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters())


class Generation(LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        if name in architectures.CONFIGS:
            self.model = T.AutoModelForCausalLM.from_config(architectures.CONFIGS[name], dtype=torch.bfloat16)
        else:
            self.pipeline = architectures.pipeline(name).to("hpu", torch.bfloat16)

    def predict_step(self, batch: Any) -> None:
        if isinstance(batch, list):
            self.pipeline(batch, num_inference_steps=50)
        else:
            self.model.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=100, eos_token_id=None)


class Updating(LightningModule):
    """With the Trainer's own clipping and step, or with neither."""

    def __init__(self, *, updates: bool) -> None:
        super().__init__()
        self.model, self.updates = T.BertForMaskedLM(T.BertConfig()), updates
        self.spare = torch.nn.Parameter(torch.zeros(1))  # it gets no gradient

    def training_step(self, tokens: Any) -> Any:
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters() if self.updates else [self.spare])


def _fit(module: LightningModule, batch: Any, devices: int = 1, precision: Any = "bf16-mixed", **options: Any) -> None:
    strategy = HPUDDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False) if devices > 1 else "auto"
    Trainer(accelerator="hpu", devices=devices, strategy=strategy, precision=precision, **options).fit(
        module, iter([batch] * 3)
    )


def _tokens(*shape: int) -> torch.Tensor:
    return torch.full(shape, 5)


if __name__ == "__main__":
    case = sys.argv[1]
    if case == "bert":  # without token types, the bare card refuses the model
        inputs = {"input_ids": _tokens(32, 512), "token_type_ids": _tokens(32, 512) * 0, "labels": _tokens(32, 512)}
        _fit(Training(T.AutoModelForMaskedLM, "bert-base-uncased"), inputs, 8)
    elif case == "t5":
        inputs = {"input_ids": _tokens(1, 1024), "labels": _tokens(1, 128)}
        _fit(Training(T.AutoModelForSeq2SeqLM, "t5-3b", is_checkpointed=True), inputs, 8, "32-true")
    elif case == "llm":
        _fit(Training(T.AutoModelForCausalLM, "SmolLM2-135M"), dict.fromkeys(("input_ids", "labels"), _tokens(4, 2048)))
    elif case.endswith("updating"):
        _fit(Updating(updates=case == "updating"), _tokens(2, 16), gradient_clip_val=1 if case == "updating" else None)
    else:
        prompts = _tokens(1, 7) if case in architectures.CONFIGS else ["a"] * 4
        Trainer(accelerator="hpu", devices=1).predict(Generation(case), iter([prompts]))
