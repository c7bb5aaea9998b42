"""Runs of the recipe within the test's process."""

from lightning.pytorch import Callback, Trainer

from lightning_hpu import GaudiConfig, SingleHPUStrategy, emulator
from lightning_hpu_recipes.stable_diffusion import StableDiffusionDataModule, StableDiffusionModule
from lightning_hpu_recipes.stable_diffusion.cli import StableDiffusionCLI

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def command(*words, callbacks=()):
    class Watched(StableDiffusionCLI):
        def instantiate_trainer(self, **kwargs):
            trainer = super().instantiate_trainer(**kwargs)
            trainer.callbacks += callbacks
            return trainer

    words = [str(word) for word in (*words, "--trainer.enable_progress_bar=false")]
    return Watched(StableDiffusionModule, StableDiffusionDataModule, args=words)


def on_card(switches, **options):
    strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(**switches))
    return Trainer(accelerator="hpu", devices=1, strategy=strategy, **QUIET, **options)


class CountsPerBatch(Callback):
    """What the card did from the end of one batch to the end of the next."""

    def __init__(self):
        self.batches, self._last = [], emulator.counts()

    def _note(self, *_, **__):
        now = emulator.counts()
        self.batches.append(now - self._last)
        self._last = now

    on_train_batch_end = on_predict_batch_end = _note
