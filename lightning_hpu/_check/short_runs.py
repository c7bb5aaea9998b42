"""Makes every Trainer and Fabric of a script, in either copy of Lightning, a short run that keeps nothing."""

import importlib
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Protocol

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu._check import _internals
from lightning_hpu._check.script_runner import ScriptRunner
from lightning_hpu._core import cards, stock_strategies
from lightning_hpu._core.import_hooks import after_import
from lightning_hpu._core.patching import replace
from lightning_hpu._core.runtime import Graphs

_ADAPTERS = {
    "lightning_hpu.pytorch": "lightning_hpu.fabric",
    "lightning_hpu.pytorch_lightning": "lightning_hpu.lightning_fabric",
}
_FILE_LOGGERS = re.compile(r"(lightning\.\w+|pytorch_lightning|lightning_fabric)\.loggers\.(csv_logs|tensorboard)")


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
        self.is_in_step = self._is_in_forward = False

    def __enter__(self) -> None:
        """The changes last until the process ends."""
        os.environ["WANDB_MODE"] = "disabled"
        self._install("lightning_hpu.pytorch")
        after_import("pytorch_lightning", partial(self._install, "lightning_hpu.pytorch_lightning"))

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if isinstance(error, Exception):  # it has cut the step short
            self._step.__exit__(kind, error, trace)
        self._step.close()

    def _install(self, package: str) -> None:
        adapter, fabric = importlib.import_module(package), importlib.import_module(_ADAPTERS[package])
        names, fabric_names = _internals.lightning_of(adapter), _internals.lightning_of(fabric)
        replace(names.Trainer, "__init__", partial(self._build_trainer, adapter))
        replace(names.Trainer, "fit", _fit_from_the_start)
        replace(names.pl.callbacks.ModelCheckpoint, "setup", self._keep_checkpoints_local)
        replace(names.DataConnector, "prepare_data", self._keep_downloads)
        replace(
            fabric_names.Fabric, "__init__", partial(self._build_fabric, fabric, names.pl.loggers.logger.DummyLogger)
        )
        replace(fabric_names.FabricModule, "forward", self._forward)

    def _keep_downloads(self, stock: Callable[[Any], None], connector: Any) -> None:
        with self._runner.files.keeping():
            stock(connector)

    # Files are private wherever they lie on this host. What would go to a server is led to a local folder.

    def _keep_checkpoints_local(self, stock: Callable[..., None], callback: Any, *args: Any, **kwargs: Any) -> None:
        if _is_remote(callback.dirpath):
            callback.dirpath = str(self._runner.scratch / "logs" / "checkpoints" / str(id(callback)))
        stock(callback, *args, **kwargs)

    def _local_loggers(self, given: Any, dummy: type) -> list[Any]:
        """Keep Lightning's loggers that write files. Any other gives way to one that takes any call."""
        folders = dict.fromkeys(("save_dir", "root_dir", "log_dir"), str(self._runner.scratch / "logs"))
        loggers = given if isinstance(given, Iterable) else [given]
        return [one if _writes_only_files(one) else type("ScratchLogger", (dummy,), folders)() for one in loggers]

    def _build_trainer(self, adapter: Any, stock: Callable[..., None], trainer: Any, **given: Any) -> None:
        names = _internals.lightning_of(adapter)
        options, shrunk_to = self._on_a_card(given, names.pl.strategies.StrategyRegistry)
        if _is_remote(given.get("default_root_dir")):
            options["default_root_dir"] = self._runner.scratch / "logs"
        stock(trainer, **options)
        trainer.loggers = self._local_loggers(trainer.loggers, names.pl.loggers.logger.DummyLogger)
        self._prepare(trainer.strategy, shrunk_to)
        self._observer.attach(trainer, adapter)

    def _build_fabric(self, adapter: Any, dummy: type, stock: Callable[..., None], fabric: Any, **given: Any) -> None:
        options, shrunk_to = self._on_a_card(given, _internals.lightning_of(adapter).STRATEGY_REGISTRY)
        theirs = given.get("callbacks") or []
        callbacks = [self, *(theirs if isinstance(theirs, list) else [theirs])]
        loggers = self._local_loggers(given.get("loggers") or [], dummy)
        stock(fabric, **options | {"loggers": loggers, "callbacks": callbacks})
        self._prepare(fabric.strategy, shrunk_to)

    def _prepare(self, strategy: Any, shrunk_to: int | None) -> None:
        _internals.start_no_processes(strategy)
        if shrunk_to is not None:
            strategy.parallelism.shrink_to(shrunk_to)
        strategy.runtime.graph_stand_in = self._observer.graphs

    def _on_a_card(self, given: dict[str, Any], registry: Any) -> tuple[dict[str, Any], int | None]:
        """Return the arguments to run with, and the number of cards unless it is the one that the script names."""
        self._runner.load_bridge()  # the script may have imported nothing new
        options, replaced = dict(given), self._observer.replaced
        accelerator, strategy = given.get("accelerator", "auto"), given.get("strategy", "auto")
        if accelerator not in ("auto", "hpu") and _name(accelerator) != "HPUAccelerator":
            options["accelerator"], asked = "hpu", f"The script asks for the accelerator {_name(accelerator)}"
            if "cpu" in _name(accelerator).lower():
                replaced("", f'{asked}. It ran as it would with `accelerator="hpu"`.', "")
            else:
                replaced("cuda", f"{asked}, which a Gaudi host lacks.", 'Pass `accelerator="hpu"` or `"auto"`.')
        for argument, device_type in stock_strategies.named_devices(strategy).items():
            if device_type != "hpu":
                message = f"The strategy's `{argument}` names the device {device_type!r}. It ran on a card."
                replaced("" if device_type == "cpu" else "cuda", message, "Name the card there, or leave it out.")
        if not _drives_a_card(strategy, registry):
            options["strategy"] = "auto"
            kind = registry[strategy]["strategy"] if isinstance(strategy, str) else type(strategy)
            replaced("cuda", f"The strategy {_name(strategy)} cannot drive a card.", stock_strategies.remedy(kind))
        if str(given.get("precision")).startswith("64"):
            options["precision"] = "32-true"
            replaced("float64", "A card has no float64 arithmetic.", 'Pass `precision="32-true"`.')
        listed = getattr(strategy, "parallel_devices", None)
        asked_for = 1 if _takes_one_device(strategy, registry) else _count(listed or given.get("devices", "auto"))
        asked_nodes = given.get("num_nodes", 1)
        devices, nodes = self._observer.place(asked_for, asked_nodes)
        options.update(devices=devices, num_nodes=nodes)
        if listed:
            strategy.parallel_devices = listed[:devices]
        stock_strategies.clear_devices(strategy)
        with suppress(MisconfigurationException):  # the script's own modules, if this host has them
            if isinstance(modules := cards.parse_devices(given.get("devices", "auto")), list):
                options["devices"] = modules[:devices]
        return options, None if (devices, nodes) == (asked_for, asked_nodes) else devices * nodes

    # A hand-written loop has no batch hooks. A step lasts from a call of a model to the first call after an update.

    def _forward(self, stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.is_in_step or self._is_in_forward):
            self._step.close()
            is_training = torch.is_grad_enabled()
            stage, inputs = "training" if is_training else "validation", (*args, kwargs) if kwargs else args
            self._step.enter_context(self._observer.fabric_step(stage, module, _internals.strategy_of(module), inputs))
            self.is_in_step = is_training
        before, self._is_in_forward = self._is_in_forward, True
        try:
            return stock(module, *args, **kwargs)
        finally:
            self._is_in_forward = before

    def on_after_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Note the end of a step, as one of Fabric's callbacks."""
        self.is_in_step = False


def validate_and_stop(trainer: Any) -> None:
    """Have `fit` go from this batch to validation, and then end."""
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
    trainer.should_stop = True


def _fit_from_the_start(stock: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Ignore `ckpt_path="last"`, since the user's own run may have left no step to take."""
    if kwargs.get("ckpt_path") == "last":
        del kwargs["ckpt_path"]
    stock(trainer, *args, **kwargs)


def _is_remote(path: Any) -> bool:
    return "://" in str(path)


def _writes_only_files(logger: Any) -> bool:
    return bool(_FILE_LOGGERS.fullmatch(type(logger).__module__)) and not _is_remote(logger.root_dir)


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
        return hasattr(strategy, "gaudi_config") or stock_strategies.is_convertible(strategy)
    # An unknown name is left for Lightning to refuse.
    return strategy not in registry or strategy.startswith("hpu_") or f"hpu_{strategy}" in registry


def _name(choice: Any) -> str:
    return repr(choice) if isinstance(choice, str) else type(choice).__name__
