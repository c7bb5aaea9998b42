"""The private names of Lightning, torch and the model libraries that running a script needs."""

import importlib
from typing import Any

from lightning_hpu._core.parallel.ranks import SeveralRanks


def lightning_of(adapter: Any) -> Any:
    """All that an adapter imports from its copy of Lightning."""
    return importlib.import_module(f"{adapter.__name__}._lightning")


def strategy_of(fabric_module: Any) -> Any:
    return fabric_module._strategy


def start_no_processes(strategy: Any) -> None:
    """Keep a strategy from spawning or forking, since the ranks that there are have been started."""
    if isinstance(strategy.parallelism, SeveralRanks) and strategy._start_method != "popen":
        strategy._start_method = "popen"
        strategy._configure_launcher()


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """A model of Transformers'."""
    return model_class._from_config(config, **options)


def save_once(checkpoint: Any, trainer: Any) -> None:
    """Have a `ModelCheckpoint` save as if it were due, unless it has saved or lacks its score."""
    if checkpoint.best_model_path or checkpoint.last_model_path:
        return
    scores = checkpoint._monitor_candidates(trainer)
    if checkpoint.monitor is None or checkpoint.monitor in scores:
        checkpoint._save_topk_checkpoint(trainer, scores)
        checkpoint._save_last_checkpoint(trainer, scores)
