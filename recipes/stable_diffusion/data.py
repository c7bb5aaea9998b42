import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_hpu.data import StaticLoader

from ..common.data import sources as text_sources
from ..common.data.cache import cached_samples
from ..common.data.columns import Columns
from ..common.data.module import Split, TextDataModule
from ..common.data.records import Record
from ..common.data.sources import Source
from ..common.errors import RecipeError
from . import digits, sources
from .cache import Cacher
from .samples import CaptionedImages, Requests, Samples, collate


class StableDiffusionDataModule(TextDataModule):
    """Captioned images to train on, and prompts to draw.

    `train_file`, `validation_file` and `test_file` are folders of images, or tables that list images.

    Args:
        prompt: What `predict` draws, in place of a file.
        prompts: A list of them, which follow `prompt`.
        prompt_column: The column of `predict_file` to read, if it has columns.
        negative_prompt_column: A column of negative prompts. An empty cell stands for `model.negative_prompt`.
        images_per_prompt: Each has a seed of its own.
        image_column: By default, `file_name` in a table and `image` in a hub data set.
        caption_column: In a table or a hub data set.
        default_caption: For the images that have none.
        caption_dropout: The share of captions left out in training, which is how a model learns guidance.
        random_crop: Train on a random part of an image that is too long, instead of its middle.
        random_flip: Mirror half of the training images.
        cache_latents: Run the VAE once per image, before training.
        cache_text: Run the text encoders once per caption, before training, and then take them off the device.
        cache_dir: The disk for the caches, which last for one run. By default, that of the output folder.
    """

    def __init__(
        self,
        *,
        prompt: str | None = None,
        prompts: list[str] | None = None,
        prompt_column: str = "prompt",
        negative_prompt_column: str | None = None,
        images_per_prompt: int = 1,
        image_column: str | None = None,
        caption_column: str = "text",
        default_caption: str | None = None,
        caption_dropout: float = 0.0,
        random_crop: bool = False,
        random_flip: bool = False,
        cache_latents: bool = False,
        cache_text: bool = False,
        cache_dir: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if images_per_prompt < 1 or not 0 <= caption_dropout <= 1:
            raise RecipeError("`--data.images_per_prompt` is at least 1, and `caption_dropout` is from 0 to 1.")
        if cache_latents and (random_crop or random_flip):
            raise RecipeError(
                "`--data.cache_latents` keeps one view of each image. Drop it, or the random crop and flip."
            )
        self.prompts = ([] if prompt is None else [prompt]) + list(prompts or [])
        if self.prompts and self._files["predict"]:
            raise RecipeError("Give prompts on the command line or in `--data.predict_file`, not in both.")
        if self.tokenizer_name_or_path:
            raise RecipeError(
                "A pipeline's tokenizers belong to its text encoders. Drop `--data.tokenizer_name_or_path`."
            )
        if isinstance(prompts, str) or prompts == [] or not all(map(str.strip, self.prompts)):
            raise RecipeError("`--data.prompt` is a text and `--data.prompts` a list of texts, and none may be empty.")
        self.prompt_column, self.negative_prompt_column = prompt_column, negative_prompt_column
        self.images_per_prompt = images_per_prompt
        self.cache_latents, self.cache_text, self.cache_dir = cache_latents, cache_text, cache_dir
        self._variety = {"caption_dropout": caption_dropout, "random_crop": random_crop, "random_flip": random_flip}
        self._layout = sources.Layout(image_column, caption_column, default_caption, replace(self.options, strips=True))
        self._datasets: dict[Split, Samples] = {}
        if negative_prompt_column:
            self.options = replace(self.options, may_be_empty=(negative_prompt_column,))

    @override
    def columns(self, split: Split) -> Columns:
        negative = {"negative_prompt_column": self.negative_prompt_column} if self.negative_prompt_column else {}
        return {"prompt_column": self.prompt_column, **negative}

    @override
    def example(self, split: Split) -> Iterable[Record]:
        return [(prompt,) for prompt in digits.PROMPTS]

    @override
    def source(self, split: Split) -> Source | None:
        if split == "predict" and self.prompts:
            records = [(prompt,) for prompt in self.prompts]
            return text_sources.Source("the given prompts", records, lambda _: records)
        if split == "predict":
            return super().source(split)
        if paths := self._files[split]:
            return sources.from_paths(
                f"--data.{split}_file", [paths] if isinstance(paths, str) else paths, self._layout
            )
        if self._hub_names:
            return sources.from_hub(self._hub_names, self.split_name(split), self._layout)
        has_images = any(paths for name, paths in self._files.items() if name != "predict")
        if split != "train" or has_images:
            return None
        trainer = self.trainer
        return sources.from_digits(
            self.batch_size * (trainer.world_size * trainer.accumulate_grad_batches if trainer else 1)
        )

    @override
    def prepare(self, source: Source, split: Split) -> Any:
        def rows(notes: Counter[str]) -> Iterator[dict[str, str]]:
            if isinstance(source, sources.ImageSource):
                return sources.checked(source, self._layout, notes)
            return ({"prompt": prompt, "negative_prompt": "".join(rest)} for prompt, *rest in source.read(notes))

        table, notes = cached_samples([StableDiffusionDataModule.__name__, split, source.key], rows)
        texts = table.remove_columns("image") if "image" in table.column_names else table  # the images may have moved
        self.digests[split] = reduce(lambda crc, rows: zlib.crc32(json.dumps(rows).encode(), crc), texts.iter(1000), 0)
        self.announce(source, {"prompts" if split == "predict" else "images": len(table), **notes})
        return CaptionedImages(table, source.open) if isinstance(source, sources.ImageSource) else table

    @override
    def kept_columns(self, split: Split = "predict") -> Iterator[dict[str, Any]]:
        rows = super().kept_columns(split)
        return (row for row in rows for _ in range(self.images_per_prompt))

    def texts(self, split: Split) -> Iterable[str]:
        """The prompts or the captions of a split."""
        samples = self.samples(split)
        if split == "predict":
            return (prompt for rows in samples.iter(1000) for prompt in rows["prompt"])
        return () if samples is None else samples.captions()

    @override
    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._datasets = {}  # another run may have another model

    def fill_caches(self) -> None:
        """Call it on every rank, with the encoders on the device."""
        assert self.trainer is not None
        folder = Path(self.cache_dir or self.trainer.default_root_dir).expanduser()
        cacher = Cacher(self.module.family, self.trainer, folder, self.batch_size, self.num_workers)
        for split in ("train", "validation"):
            if self.samples(split) is not None and self.cache_latents:
                cacher.cache_images(self._dataset(split))
            if self.samples(split) is not None and self.cache_text:
                cacher.cache_texts(self._dataset(split))

    def _dataset(self, split: Split) -> Samples:
        if split not in self._datasets:
            variety: dict[str, Any] = {"varies_by_epoch": True, **self._variety} if split == "train" else {}
            self._datasets[split] = Samples(self.samples(split), self.module.size, self.seed, **variety)
        return self._datasets[split]

    @override
    def loader(self, samples: Any, split: Split) -> StaticLoader:
        if split != "predict":
            return self.static_loader(self._dataset(split), split, collate_fn=collate)
        everything = range(len(samples) * self.images_per_prompt)
        # With nothing to do, Lightning would skip the hooks that complete the output.
        left = [at for at in everything if at not in self.finished] or everything[-1:] if self.finished else everything
        return self.static_loader(Requests(samples, self.images_per_prompt, self.seed, left), split, collate_fn=collate)
