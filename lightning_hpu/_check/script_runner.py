"""Runs the user's script in this process, which it changes for good, and reports on it."""

import builtins
import os
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

import lightning_hpu
from lightning_hpu import emulator
from lightning_hpu._check.device_repair import DeviceRepair
from lightning_hpu._check.file_undo import FileUndo
from lightning_hpu._check.short_trainers import ShortTrainers
from lightning_hpu._core import bridge
from lightning_hpu._core.patching import replace
from lightning_hpu.diagnostics import errors
from lightning_hpu.diagnostics.report import Finding, Report, in_units
from lightning_hpu.diagnostics.source_lines import Locator, Place, is_installed
from lightning_hpu.pytorch._lightning import DataConnector

_LOAD_THE_BRIDGE = {"torch", "lightning", "lightning_hpu", "habana_frameworks"}
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
)
_OLD_NAMESPACE = (
    "`check` watches the Trainer of `lightning.pytorch`. Import that in place of `pytorch_lightning`, or give your"
    " Trainer the callback `lightning_hpu.pytorch_lightning.callbacks.GaudiCheck`."
)


class ScriptRunner:
    """`target` is a script's path, or a module's name if `is_module`."""

    def __init__(self, target: str, arguments: Sequence[str], *, is_module: bool, steps: int, scratch: Path) -> None:
        self.files = FileUndo(scratch / "originals")
        self._target, self._arguments, self._is_module = target, arguments, is_module
        self._steps, self._scratch = steps, scratch
        self._report, self._locator = Report(), Locator()
        self._start = Place(target if is_module else os.path.abspath(target), 1)
        self._has_card = False

    def run(self) -> Report:
        os.dup2(2, 1)  # standard output is for the report
        sys.stdout = sys.stderr
        self._keep_files_apart()
        ShortTrainers(self._report, self._steps, self._scratch / "logs", self._add_finding).install()
        repair = DeviceRepair(self._add_finding)
        repair.replace_cuda_calls()
        replace(Trainer, "__init__", self._build_trainer)
        replace(builtins, "__import__", self._import)
        replace(lightning_hpu, "emulate", lambda *_, **__: None)  # it is emulated already
        replace(os, "execve", _refuse_exec)
        replace(os, "execv", _refuse_exec)
        try:
            with repair:
                self._run_as_main()
        except SystemExit as ending:
            if ending.code:
                self._report.add(errors.finding_for(ending, self._locator.raiser(ending) or self._start))
        except Exception as error:
            traceback.print_exc()
            self._report.add(errors.finding_for(error, self._locator.raiser(error) or self._start))
        if self._report.emulated and not self._report.fits["Gaudi 2"]:
            message = f"The peak of {in_units(self._report.peak_memory_bytes)} is more than a Gaudi 2 has."
            self._report.add(Finding.at(self._start, "memory", message))
        return self._report

    def _keep_files_apart(self) -> None:
        (self._scratch / "logs").mkdir()
        os.environ.update(TMPDIR=str(self._scratch), LIGHTNING_HPU_RUNS=str(self._scratch / "runs"))
        tempfile.tempdir = None
        caches = [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
        self.files.start(apart_from=[self._scratch, Path.home() / ".cache", *caches])

        def keep_downloads(stock: Callable[[Any], None], connector: Any) -> None:
            with self.files.paused():
                stock(connector)

        replace(DataConnector, "prepare_data", keep_downloads)

    def _run_as_main(self) -> None:
        sys.argv = [self._target, *self._arguments]
        if self._is_module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(self._target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(self._target).resolve().parent))
            runpy.run_path(self._start.file, run_name="__main__")

    def _import(self, stock: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        """The bridge loads when the script imports torch, as on a Gaudi host: so what it sets first is in time."""
        package = name.partition(".")[0]
        if package in _LOAD_THE_BRIDGE:
            self._load_bridge()
        elif package == "pytorch_lightning" and not is_installed(sys._getframe(2).f_code.co_filename):
            raise ImportError(_OLD_NAMESPACE)  # its Trainer would run to the end, unwatched
        return stock(name, *args, **kwargs)

    def _build_trainer(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._load_bridge()  # the script may have imported nothing new
        stock(*args, **kwargs)

    def _load_bridge(self) -> None:
        if not self._has_card:
            self._has_card = True
            emulator.emulate_if_asked()
            if not bridge.is_installed():
                emulator.emulate()
            bridge.load()

    def _add_finding(self, kind: str, message: str, cure: str = "") -> None:
        self._report.add(Finding.at(self._locator.here() or self._start, kind, message, cure))


def _refuse_exec(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "The script starts another program in its place, which would run unchecked. Give --emulate, --lazy, --eager"
        " and --gaudi-config to `check`, before the script."
    )
