"""Runs the user's script in this process, and keeps what it writes apart."""

import builtins
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from lightning_hpu import emulator
from lightning_hpu._check.overlay import Overlay
from lightning_hpu._check.program import Program
from lightning_hpu._core import bridge, cards
from lightning_hpu._core.patching import replace
from lightning_hpu.diagnostics.source_lines import Locator, Place

_LOAD_THE_BRIDGE = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_hpu", "habana_frameworks"}


class Stop(BaseException):
    """Ends the script, past its own handlers of errors."""


class ScriptRunner:
    """Runs one program once. That changes this process for good."""

    def __init__(self, program: Program, arguments: Sequence[str], files: Overlay, scratch: Path) -> None:
        self.files, self.scratch = files, scratch
        self.locator = Locator()
        self.start = Place(program.target, 1)
        self._program, self._arguments = program, arguments

    def run(self, load_bridge: Callable[[], None], *modes: AbstractContextManager[Any]) -> BaseException | None:
        """Return what ended the script early, if anything did."""
        os.dup2(2, 1)  # standard output is for the report
        sys.stdout = sys.stderr
        self._load, self._has_card = load_bridge, False
        self._keep_files_apart()
        replace(builtins, "__import__", self._import)
        replace(os, "execve", _refuse_exec)
        replace(os, "execv", _refuse_exec)
        try:
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                sys.argv = [self._program.target, *self._arguments]
                self._program.run()
        except SystemExit as ending:
            return ending if ending.code else None
        except (Exception, Stop) as error:
            return error
        return None

    def here(self) -> Place:
        return self.locator.here() or self.start

    def _keep_files_apart(self) -> None:
        self.files.enter()
        (self.scratch / "logs").mkdir(exist_ok=True)
        os.environ["LIGHTNING_HPU_RUNS"] = str(self.scratch / "runs")  # or a recipe would resume the user's run

    def _import(self, stock: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        """The bridge loads when the script imports torch, as on a Gaudi host: so what it sets first is in time."""
        if name.partition(".")[0] in _LOAD_THE_BRIDGE:
            self.load_bridge()
        return stock(name, *args, **kwargs)

    def load_bridge(self) -> None:
        if not self._has_card:
            self._has_card = True
            self._load()
            emulator.ignore_further_requests()  # the script may ask for other cards


def load_cards() -> int:
    """Load the bridge, or else the emulator. Return the number of cards that "auto" means, or 0 if that is open."""
    asked = int(os.environ.get("LIGHTNING_HPU_EMULATE") or 0)
    if asked or not bridge.is_installed():
        emulator.emulate(max(2, asked))
    else:
        asked = cards.available_count()
    bridge.load()
    return asked


def _refuse_exec(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "The script starts another program in its place, which would run unchecked. Give --emulate, --lazy, --eager"
        " and --gaudi-config to `lightning-hpu`, before the script."
    )
