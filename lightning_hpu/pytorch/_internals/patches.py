"""Changes to Lightning itself. Each acts only where Lightning would fail, or on an object of ours."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_hpu._core import bridge, random_state
from lightning_hpu._core.checkpoints import load_as_in_eager_mode
from lightning_hpu._core.connector import refuse_other_adapters
from lightning_hpu._core.parallel.stored import StoredCheckpoint
from lightning_hpu._core.patching import replace
from lightning_hpu.data import StaticLoader

from .._lightning import (
    PACKAGE,
    CallbackConnector,
    DataConnector,
    IndexBatchSamplerWrapper,
    MisconfigurationException,
    pl,
)


def install() -> None:
    replace(CallbackConnector, "on_trainer_init", _refuse_callbacks_of_the_other_copy)
    replace(DataConnector, "_prepare_dataloader", _prepare_static_loader)
    replace(pl.core.saving, "pl_load", load_as_in_eager_mode)
    replace(pl.core.saving, "pl_load", _load_file_or_folder)
    random_state.install(pl)
    bridge.when_loaded(lambda: replace(pl.core.saving, "_default_map_location", _map_location))


def _refuse_callbacks_of_the_other_copy(stock: Callable[..., None], connector: Any, callbacks: Any, *rest: Any) -> None:
    """As the Trainer is built, which would otherwise fail on them with "Expected a parent"."""
    refuse_other_adapters(callbacks if isinstance(callbacks, list | tuple) else [callbacks], PACKAGE)
    stock(connector, callbacks, *rest)


def _prepare_static_loader(stock: Callable[..., Any], connector: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
    """Does for a `StaticLoader` what Lightning does for a `DataLoader`."""
    if not isinstance(loader, StaticLoader):
        return stock(connector, loader, shuffle, mode)
    trainer = connector.trainer
    if mode == "train" and trainer.lightning_module.automatic_optimization:
        _require_same_accumulation(trainer, loader)
    if trainer.overfit_batches and trainer.state.fn == "fit":
        loader = copy.copy(loader)
        loader.shuffle = False
    if mode == "predict":
        loader = copy.copy(loader)
        loader.batch_sampler = IndexBatchSamplerWrapper(loader.sampler)
    return loader


def _require_same_accumulation(trainer: Any, loader: StaticLoader) -> None:
    wanted = {trainer.accumulate_grad_batches}
    for callback in trainer.callbacks:
        if isinstance(callback, pl.callbacks.GradientAccumulationScheduler):
            wanted = set(callback.scheduling.values())
    if wanted != {loader.accumulate_grad_batches}:
        raise MisconfigurationException(
            f"The StaticLoader has `accumulate_grad_batches={loader.accumulate_grad_batches}`, but the Trainer"
            f" accumulates {' and '.join(map(str, sorted(wanted)))} batches, so `batch.loss` would weigh the samples"
            " wrongly. Give both the same number."
        )


def _load_file_or_folder(stock: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
    """Let `load_from_checkpoint` open the folders of DeepSpeed and FSDP, which it gets as `best_model_path`."""
    if not (isinstance(path, str | Path) and os.path.isdir(path)):
        return stock(path, *args, **options)
    return StoredCheckpoint(path, options.get("weights_only")).read()


def _map_location(stock: Callable[..., Any], stored: Any, location: Any) -> Any:
    """For `load_from_checkpoint`. In lazy mode `torch.load` passes tensors, not storages, and takes no None back."""
    return stored if isinstance(stored, Tensor) else stock(stored, location)
