"""Masked language modelling on an unmodified BERT: `python bert.py corpus.txt`, with one passage per line.

Without a card: `lightning-hpu run --emulate 1 bert.py corpus.txt`.
"""

import argparse
from functools import partial
from pathlib import Path

import lightning as L
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

from lightning_hpu import GaudiConfig, HPUAccelerator, HPUFastDDPStrategy


class MaskedLM(L.LightningModule):
    def __init__(self, name: str, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForMaskedLM.from_pretrained(name).train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        # Transformers would read a 2D mask on the host. It takes an additive 4D mask as it is.
        padding = torch.where(batch["attention_mask"][:, None, None, :].bool(), 0.0, -1e4)
        loss = self.model(batch["input_ids"], attention_mask=padding, labels=batch["labels"]).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune BERT on a text file.")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--output", default="bert-tuned")
    arguments = parser.parse_args()
    L.seed_everything(0, workers=True)

    # Every batch has one shape, so the card compiles once: rows are padded alike, and a short last batch is dropped.
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    encode = partial(tokenizer, padding="max_length", truncation=True, max_length=128)
    rows = [encode(line) for line in arguments.corpus.read_text("utf-8-sig").splitlines() if line.strip()]
    masking = DataCollatorForLanguageModeling(tokenizer)
    loader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True, drop_last=True, collate_fn=masking)

    is_lazy = HPUAccelerator.is_lazy()
    switches = GaudiConfig(
        use_hpu_graphs=is_lazy, torch_compile=not is_lazy, use_fused_adam=True, use_fused_clip_norm=True
    )
    trainer = L.Trainer(
        accelerator="hpu",
        strategy=HPUFastDDPStrategy(gaudi_config=switches),
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        max_epochs=arguments.epochs,
    )
    module = MaskedLM(arguments.model, arguments.learning_rate)
    trainer.fit(module, loader)
    if trainer.is_global_zero:
        module.model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
