"""Makes every Trainer and Fabric of a script, in either copy of Lightning, a short run that keeps nothing."""

import importlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._check import _internals
from lightning_hpu._check.script_runner import ScriptRunner
from lightning_hpu._core import cards
from lightning_hpu._core.import_hooks import after_import
from lightning_hpu._core.patching import replace
from lightning_hpu._core.runtime import Graphs

_ADAPTERS = {
    "lightning_hpu.pytorch": "lightning_hpu.fabric",
    "lightning_hpu.pytorch_lightning": "lightning_hpu.lightning_fabric",
}


class Observer(Protocol):
    """What `check`, `estimate` and `tune` each do with the runs."""

    graphs: Graphs | None
    """What takes the place of HPU graphs and of compiled code, if anything does."""

    def place(self, devices: int | None, nodes: int) -> tuple[int, int]:
        """The devices and nodes to run on, given those asked for. None is "auto"."""

    def replaced(self, kind: str, message: str, cure: str) -> None:
        """An argument that would fail on a card was replaced. Without a `kind`, that is no fault."""

    def attach(self, trainer: Any, adapter: Any) -> None: ...

    def fabric_step(self, stage: str, module: Any, strategy: Any, inputs: Any) -> Any:
        """A context around one step of a hand-written loop. It raises `Stop` when it has seen enough."""


class ShortRuns:
    """Changes the arguments of each Trainer and Fabric, and tells the observer of their steps."""

    def __init__(self, runner: ScriptRunner, observer: Observer) -> None:
        self._runner, self._observer = runner, observer
        self._step = ExitStack()
        self._is_in_step = self._is_in_forward = False

    def __enter__(self) -> None:
        """The changes last until the process ends."""
        os.environ["WANDB_MODE"] = "disabled"
        self._install("lightning_hpu.pytorch")
        after_import("pytorch_lightning", partial(self._install, "lightning_hpu.pytorch_lightning"))

    def __exit__(self, *_: Any) -> None:
        self._step.close()

    def _install(self, package: str) -> None:
        adapter, fabric = importlib.import_module(package), importlib.import_module(_ADAPTERS[package])
        names, fabric_names = _internals.lightning_of(adapter), _internals.lightning_of(fabric)
        replace(names.Trainer, "__init__", partial(self._build_trainer, adapter))
        replace(names.pl.callbacks.ModelCheckpoint, "setup", self._redirect_checkpoints)
        replace(names.DataConnector, "prepare_data", self._keep_downloads)
        replace(fabric_names.Fabric, "__init__", partial(self._build_fabric, fabric))
        replace(fabric_names.FabricModule, "forward", self._forward)

    def _keep_downloads(self, stock: Callable[[Any], None], connector: Any) -> None:
        with self._runner.files.paused():
            stock(connector)

    def _redirect_checkpoints(self, stock: Callable[..., None], callback: Any, *args: Any, **kwargs: Any) -> None:
        callback.dirpath = str(self._runner.scratch / "logs" / "checkpoints" / str(id(callback)))
        stock(callback, *args, **kwargs)

    def _build_trainer(self, adapter: Any, stock: Callable[..., None], trainer: Any, **given: Any) -> None:
        names, logs = _internals.lightning_of(adapter), self._runner.scratch / "logs"
        options = self._on_a_card(given, names.pl.strategies.StrategyRegistry) | {"default_root_dir": logs}
        if given.get("logger") is not False and not given.get("barebones"):
            options["logger"] = _scratch_logger(names.pl.loggers.logger.DummyLogger, logs)
        stock(trainer, **options)
        self._prepare(trainer.strategy)
        self._observer.attach(trainer, adapter)

    def _build_fabric(self, adapter: Any, stock: Callable[..., None], fabric: Any, **given: Any) -> None:
        options = self._on_a_card(given, _internals.lightning_of(adapter).STRATEGY_REGISTRY)
        theirs = given.get("callbacks") or []
        callbacks = [self, *(theirs if isinstance(theirs, list) else [theirs])]
        stock(fabric, **options | {"loggers": None, "callbacks": callbacks})
        self._prepare(fabric.strategy)

    def _prepare(self, strategy: Any) -> None:
        _internals.start_no_processes(strategy)
        strategy.runtime.graph_stand_in = self._observer.graphs

    def _on_a_card(self, given: dict[str, Any], registry: Any) -> dict[str, Any]:
        self._runner.load_bridge()  # the script may have imported nothing new
        options, replaced = dict(given), self._observer.replaced
        accelerator, strategy = given.get("accelerator", "auto"), given.get("strategy", "auto")
        if accelerator not in ("auto", "hpu") and _name(accelerator) != "HPUAccelerator":
            options["accelerator"], asked = "hpu", f"The script asks for the accelerator {_name(accelerator)}"
            if "cpu" in _name(accelerator).lower():
                replaced("", f'{asked}. It ran as it would with `accelerator="hpu"`.', "")
            else:
                replaced("cuda", f"{asked}, which a Gaudi host lacks.", 'Pass `accelerator="hpu"` or `"auto"`.')
        if not _drives_a_card(strategy, registry):
            options["strategy"] = "auto"
            cure = 'Name it, as in `strategy="ddp"`, or use its counterpart in `lightning_hpu`.'
            replaced("cuda", f"The strategy {_name(strategy)} cannot drive a card.", cure)
        if str(given.get("precision")).startswith("64"):
            options["precision"] = "32-true"
            replaced("float64", "A card has no float64 arithmetic.", 'Pass `precision="32-true"`.')
        listed = getattr(strategy, "parallel_devices", None)
        asked_for = 1 if _takes_one_device(strategy, registry) else _count(listed or given.get("devices", "auto"))
        options["devices"], options["num_nodes"] = self._observer.place(asked_for, given.get("num_nodes", 1))
        if listed:
            strategy.parallel_devices = listed[: options["devices"]]
        with suppress(MisconfigurationException):  # the script's own modules, if this host has them
            if isinstance(modules := cards.parse_devices(given.get("devices", "auto")), list):
                options["devices"] = modules[: options["devices"]]
        return options

    # A hand-written loop has no batch hooks. A step lasts from a call of a model to the first call after an update.

    def _forward(self, stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_in_step or self._is_in_forward):
            self._step.close()
            is_training = torch.is_grad_enabled()
            stage, inputs = "training" if is_training else "validation", (*args, kwargs) if kwargs else args
            self._step.enter_context(self._observer.fabric_step(stage, module, _internals.strategy_of(module), inputs))
            self._is_in_step = is_training
        before, self._is_in_forward = self._is_in_forward, True
        try:
            return stock(module, *args, **kwargs)
        finally:
            self._is_in_forward = before

    def on_after_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Note the end of a step, as one of Fabric's callbacks."""
        self._is_in_step = False


def _scratch_logger(base: type, folder: Path) -> Any:
    """Takes any call, as the user's logger might, and sends nothing anywhere."""
    return type("ScratchLogger", (base,), dict.fromkeys(("save_dir", "root_dir", "log_dir"), str(folder)))()


def _count(devices: Any) -> int | None:
    if str(devices) in ("auto", "-1"):
        return None
    if isinstance(devices, str) and "," in devices:
        return len(devices.strip(",").split(","))
    return int(devices) if isinstance(devices, int | str) else len(devices)


def _takes_one_device(strategy: Any, registry: Any) -> bool:
    """Tell whether a strategy, or the one registered under a name, is not one of Lightning's parallel ones."""
    if isinstance(strategy, str):
        return strategy in registry and not hasattr(registry[strategy]["strategy"], "parallel_devices")
    return not hasattr(strategy, "parallel_devices")


def _drives_a_card(strategy: Any, registry: Any) -> bool:
    if not isinstance(strategy, str):
        return hasattr(strategy, "gaudi_config")
    # An unknown name is left for Lightning to refuse.
    return strategy not in registry or strategy.startswith("hpu_") or f"hpu_{strategy}" in registry


def _name(choice: Any) -> str:
    return repr(choice) if isinstance(choice, str) else type(choice).__name__
