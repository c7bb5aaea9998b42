"""From decoded pixels to files: the safety check, PNGs with their settings, and contact sheets."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from typing_extensions import override

from ..common.cli import files
from ..common.cli.predictions import PredictionWriter
from ..common.errors import RecipeError
from .families import Family

_MOST_ON_SHEET = 100
_TILE_SIDES = (48, 256)
_GAP = 4


def develop(family: Family, pixels: Tensor, *, check: bool) -> tuple[list[Image.Image], list[bool]]:
    """Do what the pipeline does after its VAE, on the host. Also returns which images the checker blacked out."""
    pipeline, flags = family.pipeline, None
    if not pixels.isfinite().all():
        raise RecipeError(
            "The model gave pixels that are not numbers. Use `--trainer.precision bf16-true` or `32-true` in place of"
            " float16; if it was being trained, lower `--model.learning_rate`."
        )
    if watermark := getattr(pipeline, "watermark", None):
        pixels = watermark.apply_watermark(pixels)
    images = pipeline.image_processor.postprocess(pixels, output_type="np")
    if check and hasattr(pipeline, "run_safety_checker"):
        images, flags = pipeline.run_safety_checker(images, family.device, family.dtype)
    return pipeline.image_processor.numpy_to_pil(images), flags or [False] * len(images)


def contact_sheet(images: Sequence[Image.Image], columns: int | None = None) -> Image.Image:
    tiles = [_tile(image) for image in images]
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    width, height = (side + _GAP for side in tiles[0].size)
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(tiles) / columns) * height + _GAP), "lightgrey")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width + _GAP, index // columns * height + _GAP))
    return sheet


def _tile(image: Image.Image) -> Image.Image:
    side = int(np.clip(max(image.size), *_TILE_SIDES))
    return ImageOps.contain(image, (side, side))


def log_samples(trainer: Trainer, images: Sequence[Image.Image]) -> None:
    if not trainer.is_global_zero:
        return
    sheet, folder = contact_sheet(images), Path(trainer.default_root_dir, "samples")
    folder.mkdir(parents=True, exist_ok=True)
    sheet.save(folder / f"step-{trainer.global_step:07}.png")
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image("samples", np.asarray(sheet), trainer.global_step, dataformats="HWC")


class ImageWriter(PredictionWriter):
    """Fills `folder`: `images/` as each batch finishes, and then `predictions.jsonl` and `contact_sheet.png`."""

    def __init__(self, folder: str | Path, *, resume: bool = False) -> None:
        super().__init__(Path(folder, "predictions.jsonl"), resume=resume)
        self.folder = Path(folder)

    @override
    def on_predict_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_predict_epoch_start(trainer, pl_module)
        data = pl_module.datamodule
        self._count = len(data.samples("predict")) * data.images_per_prompt
        if trainer.is_global_zero and not data.finished:
            self.path.unlink(missing_ok=True)  # it describes the images that now go
            for earlier in filter(lambda path: path.stem.isdecimal(), self.folder.glob("images/*.png")):
                earlier.unlink()
        (self.folder / "images").mkdir(parents=True, exist_ok=True)
        trainer.strategy.barrier()

    @override
    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        with ThreadPoolExecutor() as pool:  # the device is idle meanwhile
            records = dict(zip(outputs, pool.map(self._save, outputs, outputs.values()), strict=True))
        super().on_predict_batch_end(trainer, pl_module, records)

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_predict_end(trainer, pl_module)
        paths = [self.folder / self._name(position) for position in range(min(self._count, _MOST_ON_SHEET))]
        if trainer.is_global_zero and (tiles := [_read_tile(path) for path in paths if path.exists()]):
            with files.replacing(self.folder / "contact_sheet.png") as partial:
                contact_sheet(tiles).save(partial, "PNG")

    def _name(self, position: int) -> str:
        return f"images/{position:0{max(6, len(str(self._count)))}}.png"

    def _save(self, position: int, result: Mapping[str, Any]) -> dict[str, Any]:
        settings, text = {name: value for name, value in result.items() if name != "image"}, PngInfo()
        for name, value in settings.items():
            text.add_text(name, str(value))
        with files.replacing(self.folder / self._name(position)) as partial:
            result["image"].save(partial, "PNG", pnginfo=text, compress_level=1)
        return {"prediction": self._name(position), **settings}


def _read_tile(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return _tile(image).copy()
