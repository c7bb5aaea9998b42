"""Averaging, clipping and AdamW on eight cards in eager mode, as a script for `estimate`."""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from transformers import BertConfig, BertForMaskedLM

from lightning_hpu import GaudiConfig, HPUDDPStrategy, HPUFastDDPStrategy, HPUFSDPStrategy

LAYERS, WIDTH = 64, 1024
STRATEGIES = {
    "fast DDP": HPUFastDDPStrategy,
    "DDP": lambda: HPUDDPStrategy(
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
        gaudi_config=GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True),
    ),
    "FSDP": HPUFSDPStrategy,
}


class Model(LightningModule):
    """Without `updates`, only its forward and backward passes run."""

    def __init__(self, name: str, *, updates: bool) -> None:
        super().__init__()
        self.is_bert, self.updates = name == "bert-base", updates
        layers = (nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.net = BertForMaskedLM(BertConfig()) if self.is_bert else nn.Sequential(*layers)

    def training_step(self, batch: Any) -> Any:
        return self.net(batch, labels=batch).loss if self.is_bert else self.net(batch).sum()

    def optimizer_step(self, epoch: int, index: int, optimizer: Any, closure: Any = None) -> None:
        if self.updates:
            optimizer.step(closure=closure)
        else:
            closure()

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    name, kind = sys.argv[1:]
    model, kind = Model(name, updates="passes alone" not in kind), kind.partition(",")[0]
    options = {"strategy": STRATEGIES[kind](), "devices": 8} if kind in STRATEGIES else {"devices": 1}
    batch = torch.full((2, 16), 5) if model.is_bert else torch.ones(1, WIDTH)
    Trainer(accelerator="hpu", gradient_clip_val=1, **options).fit(model, iter([batch] * 3))
