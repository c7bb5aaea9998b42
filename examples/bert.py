"""Masked language modelling on an unmodified BERT: `python bert.py corpus.txt`, with one passage per line.

Without a card: `lightning-hpu run --emulate 1 bert.py corpus.txt`.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForMaskedLM, AutoTokenizer, BatchEncoding, DataCollatorForLanguageModeling

import lightning_hpu  # noqa: F401


class MaskedLM(L.LightningModule):
    def __init__(self, name: str, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForMaskedLM.from_pretrained(name).train()

    def training_step(self, batch: BatchEncoding) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: BatchEncoding) -> None:
        loss = self.model(**batch).loss
        self.log("val_loss", loss, prog_bar=True, batch_size=len(batch["input_ids"]), sync_dist=True)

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

    # A card compiles for each new shape, so all rows are padded to one length.
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    lines = [line for line in arguments.corpus.read_text("utf-8-sig").splitlines() if line.strip()]
    rows = [tokenizer(line, padding="max_length", truncation=True, max_length=128) for line in lines]
    training, validation = random_split(rows, [0.9, 0.1])
    masking = DataCollatorForLanguageModeling(tokenizer)

    module = MaskedLM(arguments.model, arguments.learning_rate)
    trainer = L.Trainer(
        accelerator="hpu",
        strategy="hpu_fast_ddp",
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        max_epochs=arguments.epochs,
    )
    trainer.fit(
        module,
        DataLoader(training, batch_size=8, shuffle=True, drop_last=True, collate_fn=masking),
        DataLoader(validation, batch_size=8, collate_fn=masking),
    )
    if trainer.is_global_zero:
        module.model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
