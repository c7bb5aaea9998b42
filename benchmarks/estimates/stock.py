"""Hugging Face's models in the loops of their tutorials, as a script for `estimate`. Lightning only hosts the loop."""

import sys
from typing import Any

import torch
import transformers as T
from lightning.pytorch import LightningModule, Trainer

from benchmarks.estimates import architectures
from benchmarks.estimates.architectures import CONFIGS
from benchmarks.fast_ddp import HOST, MaskedLM
from lightning_hpu import HPUDDPStrategy


class Training(LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = model.train()

    def loss(self, batch: dict[str, Any]) -> Any:
        return self.model(**batch).loss

    def training_step(self, batch: dict[str, Any]) -> None:
        optimizer: Any = self.optimizers()
        self.manual_backward(self.loss(batch))
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters())


class FlowMatching(Training):
    """Its latents and texts are encoded beforehand, as those of our preset are."""

    def loss(self, batch: dict[str, Any]) -> Any:
        latents = batch["latents"]
        noise, level = torch.randn_like(latents), torch.randn(len(latents), 1, 1, 1, device=self.device).sigmoid()
        noisy = (1 - level) * latents + level * noise
        prediction = self.model(noisy, batch["text"], batch["pooled"], 1000 * level.flatten()).sample
        return torch.nn.functional.mse_loss(prediction.float(), noise - latents)


class Generation(LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        if name in CONFIGS:
            self.model = T.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)
        else:
            self.pipeline = architectures.pipeline(name).to("hpu", torch.bfloat16)

    def predict_step(self, batch: Any) -> None:
        if isinstance(batch, list):
            self.pipeline(batch, num_inference_steps=50)
        else:
            self.model.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=100, eos_token_id=None)


def _fit(module: LightningModule, batch: Any, devices: int = 1, precision: Any = "bf16-mixed", **options: Any) -> None:
    if devices > 1:
        options.setdefault("strategy", HPUDDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False))
    Trainer(accelerator="hpu", devices=devices, precision=precision, **options).fit(module, iter([batch] * 3))


def _tokens(*shape: int) -> torch.Tensor:
    return torch.full(shape, 5)


if __name__ == "__main__":
    case = sys.argv[1]
    if case == "bert":  # without token types, the bare card refuses the model
        inputs = {"input_ids": _tokens(32, 512), "token_type_ids": _tokens(32, 512) * 0, "labels": _tokens(32, 512)}
        _fit(Training(T.AutoModelForMaskedLM.from_config(CONFIGS["bert-base-uncased"])), inputs, 8)
    elif case == "t5":
        inputs = {"input_ids": _tokens(1, 1024), "labels": _tokens(1, 128)}
        t5 = T.AutoModelForSeq2SeqLM.from_config(CONFIGS["t5-3b"])
        t5.gradient_checkpointing_enable({"use_reentrant": False})
        _fit(Training(t5), inputs, 8, "32-true")
    elif case == "llm":
        inputs = {"input_ids": _tokens(4, 2048), "labels": _tokens(4, 2048)}
        _fit(Training(T.AutoModelForCausalLM.from_config(CONFIGS["SmolLM2-135M"])), inputs)
    elif case == "sd3":
        shapes = {"latents": (16, 16, 32, 32), "text": (16, 77 + 256, 4096), "pooled": (16, 2048)}
        inputs = {name: torch.empty(shape) for name, shape in shapes.items()}
        _fit(
            FlowMatching(architectures.pipeline("stable-diffusion-3-medium-diffusers").transformer),
            inputs,
            8,
            num_nodes=2,
        )
    elif case.startswith("host-bound"):
        strategy = {"strategy": "hpu_fast_ddp"} if case.endswith("fast") else {}
        module = MaskedLM(HOST.layers, HOST.width, HOST.vocabulary, is_fused=False)
        _fit(module, _tokens(*HOST.batch), 2, "32-true", **strategy)
    else:
        prompts = _tokens(1, 7) if case in CONFIGS else ["a"] * 4
        Trainer(accelerator="hpu", devices=1).predict(Generation(case), iter([prompts]))
