"""Runs the frozen encoders once, before training, and keeps their results in memory-mapped files.

The ranks of a host share the work and the files. These are unlinked as soon as they are mapped, so they never go
stale, and they vanish with the run however it ends.
"""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..common.errors import RecipeError
from .families import Family
from .samples import Samples, collate

Tables = dict[str, Tensor]


class Cacher:
    def __init__(self, family: Family, trainer: Trainer, folder: Path, batch_size: int, num_workers: int) -> None:
        self._family, self._trainer, self._folder = family, trainer, folder
        self._batch_size, self._num_workers = batch_size, num_workers

    def cache_images(self, samples: Samples) -> None:
        def encode(batch: dict[str, Any]) -> Tables:
            moments = self._family.encode_images(self._family.upload(batch["pixels"]))
            return {"moments": moments, "framing": batch["framing"]}

        samples.cached_images = self._tabulate("latents", samples, collate, encode)

    def cache_texts(self, samples: Samples) -> None:
        captions = list(dict.fromkeys([*samples.images.captions(), *[""] * (samples.caption_dropout > 0)]))
        tables = self._tabulate("text embeddings", captions, list, self._family.encode_text)
        samples.cached_texts = {caption: row for row, caption in enumerate(captions)}, tables

    def _tabulate(self, what: str, items: Any, join: Callable[[Any], Any], encode: Callable[[Any], Tables]) -> Tables:
        trainer, count, size = self._trainer, len(items), self._batch_size
        # Every rank takes a turn, since each must learn the shapes. Filler repeats the last item.
        ranks = trainer.num_devices
        starts = range(trainer.local_rank * size, -(-count // (size * ranks)) * size * ranks, size * ranks)
        batches = [[min(row, count - 1) for row in range(start, start + size)] for start in starts]
        loader = DataLoader(
            items, batch_sampler=batches, collate_fn=join, num_workers=self._num_workers, generator=torch.Generator()
        )
        is_quiet = not trainer.is_global_zero or trainer.progress_bar_callback is None
        tables: Tables = {}
        for start, batch in zip(starts, tqdm(loader, f"Caching {what}", disable=is_quiet), strict=True):
            with trainer.precision_plugin.forward_context():
                encoded = encode(batch)
            tables = tables or {name: self._allocate(what, count, like) for name, like in encoded.items()}
            for name, values in encoded.items():
                tables[name][start : start + size] = values.cpu()[: max(count - start, 0)]
        trainer.strategy.barrier()
        return tables

    def _allocate(self, what: str, rows: int, like: Tensor) -> Tensor:
        trainer, shape = self._trainer, torch.Size((rows, *like.shape[1:]))
        path = self._folder / f"cache-{trainer.strategy.broadcast(uuid.uuid4().hex)}-{trainer.node_rank}"
        try:
            if trainer.local_rank == 0:
                _reserve(path, shape.numel() * like.element_size(), what)
            trainer.strategy.barrier()
            table = torch.from_file(str(path), shared=True, size=shape.numel(), dtype=like.dtype).view(shape)
            trainer.strategy.barrier()
        finally:
            path.unlink(missing_ok=True)
        return table


def _reserve(path: Path, size: int, what: str) -> None:
    """A full disk is an error here. In a mapped file it would be a crash."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise RecipeError(
            f"The cache of {what} needs {size / 1e9:.1f} GB in {path.parent}: {error.strerror}."
            " Name another place with `--data.cache_dir`, or turn the cache off."
        ) from None
