"""Keeps the module paths of earlier releases importable, since configs and pickles name classes by them."""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PLUGIN = {
    "accelerator": "pytorch.accelerator",
    "bridge": "_core.bridge",
    "callbacks.check": "pytorch.callbacks.check",
    "callbacks.memory": "pytorch.callbacks.memory",
    "callbacks.recompilation": "pytorch.callbacks.recompilation",
    "callbacks.throughput": "pytorch.callbacks.throughput",
    "checkpoint": "pytorch.plugins.io_plugin",
    "gradients.averager": "_core.gradients.averager",
    "graphs.cache": "_core.graphs.cache",
    "loss_scaling": "_core.loss_scaling",
    "precision": "pytorch.plugins.precision",
    "profiler": "pytorch.profiler.profiler",
    "strategies.cluster": "pytorch.plugins.environments",
    "strategies.ddp": "pytorch.strategies",
    "strategies.deepspeed": "pytorch.strategies.deepspeed",
    "strategies.fast_ddp": "pytorch.strategies.fast_ddp",
    "strategies.fsdp": "pytorch.strategies.fsdp",
    "strategies.launcher": "pytorch.strategies.launcher",
    "strategies.sharded_precision": "pytorch.plugins",
    "strategies.single": "pytorch.strategies.single",
}
_RECIPES = {
    **{name: f"cli.{name}" for name in ("checkpoints", "options", "outputs", "predictions", "presets", "report")},
    **{name: f"data.{name}" for name in ("cache", "examples", "formats", "records", "sources")},
}
NEW_PATHS = {
    f"{package}.{old}": f"{package}.{new}"
    for package, moves in (("lightning_hpu", _PLUGIN), ("lightning_hpu_recipes.common", _RECIPES))
    for old, new in moves.items()
}


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in NEW_PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(NEW_PATHS[module.__name__])
