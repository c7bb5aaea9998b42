"""`losses.jsonl`: the loss of each document or conversation that `test` reads."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from ..common.cli import files
from ..common.data import Split
from ..common.errors import RecipeError
from ..common.ranks import gather
from ..common.tensors import IGNORED

_KEYS = ("row", "loss", "log_probability", "tokens")


class RowLossWriter(Callback):
    """Adds up, for each record of the input, the losses of its tokens that `test_step` returns."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @override
    def on_test_start(self, trainer: Any, pl_module: LightningModule) -> None:
        data = self._data = trainer.datamodule
        splits: tuple[Split, ...] = "test", "validation", "train"
        self._split = next(split for split in splits if split in data.record_counts)
        if taken := sorted(set(_KEYS) & set(data.keep_columns)):
            raise RecipeError(f"`test` writes its own `{taken[0]}`. Rename that column of `--data.keep_columns`.")
        self._kept = data.kept_columns(self._split)
        self._sums = np.zeros((data.record_counts[self._split], 2))  # of the losses, and of the tokens

    @override
    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        rows = self._data.samples("test")[batch.positions.tolist()[: batch.size]]
        losses = outputs.cpu().double().numpy()
        for loss, labels, records, ends in zip(losses, rows["labels"], rows["records"], rows["ends"], strict=False):
            per_token = np.stack([loss, np.array(labels) != IGNORED], axis=1)
            np.add.at(self._sums, records, np.add.reduceat(per_token, [0, *ends[:-1]]))

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sums = np.sum(gather(self._sums), axis=0)
        if not trainer.is_global_zero:
            return
        with files.replacing(self.path) as partial, partial.open("w", encoding="utf-8") as file:
            for row, ((total, count), kept) in enumerate(zip(sums, self._kept, strict=False), start=1):
                scores = (total / count, -total) if count else (None, None)
                if count or self._split != "train":  # of the training data, only what was held out
                    print(json.dumps(kept | dict(zip(_KEYS, (row, *scores, int(count)), strict=True))), file=file)
