"""The data sets. Whatever is random about a sample follows from the seed, the epoch and the sample's position."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from .photos import frame


@dataclass
class CaptionedImages:
    table: Any
    """A `datasets.Dataset` with the columns `image`, which `read` understands, and `caption`."""
    read: Callable[[str], Image.Image]

    def __len__(self) -> int:
        return len(self.table)

    def select(self, rows: Sequence[int]) -> "CaptionedImages":
        return CaptionedImages(self.table.select(rows), self.read)

    def captions(self) -> Iterator[str]:
        return (caption for rows in self.table.iter(1000) for caption in rows["caption"])


@dataclass
class Samples:
    """A sample has `seed` and `framing`; `pixels` or cached `moments`; and `caption` or cached `text`."""

    images: CaptionedImages
    size: tuple[int, int]
    seed: int
    varies_by_epoch: bool = False
    caption_dropout: float = 0.0
    random_crop: bool = False
    random_flip: bool = False
    cached_images: dict[str, Tensor] | None = None  # a row per sample
    cached_texts: tuple[dict[str, int], dict[str, Tensor]] | None = None  # each caption's row, and the rows
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch if self.varies_by_epoch else 0

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, position: int) -> dict[str, Any]:
        record, chance = self.images.table[position], Random(f"{self.seed} {self.epoch} {position}")
        sample: dict[str, Any] = {"seed": chance.getrandbits(32)}
        caption = "" if chance.random() < self.caption_dropout else record["caption"]
        if self.cached_texts is None:
            sample["caption"] = caption
        else:
            rows, tables = self.cached_texts
            sample["text"] = {name: table[rows[caption]] for name, table in tables.items()}
        if self.cached_images is not None:
            return sample | {name: table[position] for name, table in self.cached_images.items()}
        flip, crop = self.random_flip and chance.random() < 0.5, chance if self.random_crop else None
        pixels, framing = frame(self.images.read(record["image"]), self.size, crop=crop, flip=flip)
        return sample | {"pixels": pixels, "framing": framing}


@dataclass
class Requests:
    """The images to generate. The images of a prompt are neighbours, and each has the seed plus its position."""

    prompts: Any
    images_per_prompt: int
    seed: int
    positions: Sequence[int]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> dict[str, Any]:
        position = self.positions[index]
        return {**self.prompts[position // self.images_per_prompt], "position": position, "seed": self.seed + position}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Numbers stay Python's, and so on the host."""
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {name: cells if isinstance(cells[0], int) else default_collate(cells) for name, cells in columns.items()}
