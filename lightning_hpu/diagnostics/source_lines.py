"""Finds the line of the user's own code behind something that happened."""

import dis
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Container, Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALLED = ("site-packages", "dist-packages")
_LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric"}
_FRAMEWORKS = {*_LIGHTNING, "torch", "lightning_hpu", "lightning_utilities", "habana_frameworks", "builtins"}
_OUR_CALLBACKS = ("lightning_hpu.pytorch.callbacks.", "lightning_hpu.pytorch_lightning.callbacks.")
_NAMED_PARTS_OF_TORCH = ("torch.distributions.", "torch.nn.utils.rnn", "torch.distributed.tensor.placement_types")
_IN_OPTIMIZER = " in the optimizer's step"
_OPTIMIZERS = ("torch.optim.", "lightning_hpu._core.optim", "habana_frameworks.torch.hpex.optimizers")


class Place(NamedTuple):
    file: str
    line: int


class Origin(NamedTuple):
    """The user's line, and where in a library, if anywhere, that line led."""

    place: Place
    through: str = ""


class Locator:
    """The user's code is whatever is not installed, and also the package that defines the LightningModule."""

    def __init__(self, model: Any = None) -> None:
        self._packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__} - _FRAMEWORKS
        optimizers = getattr(model, "configure_optimizers", None)
        self._optimizer = optimizers and Origin(definition(optimizers), _IN_OPTIMIZER)

    def caller(self) -> Origin | None:
        """Who is running now. None if it is the own doing of Lightning, DDP or our callbacks, as in `self.log`."""
        through, is_in_module = "", False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            module = _module(frame)
            package = module.partition(".")[0]
            if self._is_users(frame):
                return Origin(_place(frame.f_code.co_filename, frame.f_lineno), through)
            if (package in _LIGHTNING and not module.endswith("fabric.wrappers")) or module.startswith(_OUR_CALLBACKS):
                return None
            is_in_module |= module == "torch.nn.modules.module"
            if module == "torch.nn.parallel.distributed" and not is_in_module:
                return None
            if module.startswith(_OPTIMIZERS):
                return self._optimizer or ((place := self.here()) and Origin(place, _IN_OPTIMIZER))
            is_library = package not in _FRAMEWORKS and package not in sys.stdlib_module_names
            if not through and (is_library or module.startswith(_NAMED_PARTS_OF_TORCH)):
                through = f" in {module}.{frame.f_code.co_name}, line {frame.f_lineno}"
            frame = frame.f_back
        return None

    def line(self) -> Place | None:
        """Return the caller's line, or else that of the installed library that Lightning has called."""
        if origin := self.caller():
            return origin.place
        for frame, line in traceback.walk_stack(sys._getframe()):
            package = _module(frame).partition(".")[0]
            if package in _LIGHTNING:
                break
            if package not in _FRAMEWORKS and package not in sys.stdlib_module_names:
                return _place(frame.f_code.co_filename, line)
        return None

    def innermost(self, frames: Iterable[tuple[FrameType, int]]) -> Place | None:
        """The first of the user's lines, however much of Lightning lies between."""
        return next((_place(frame.f_code.co_filename, line) for frame, line in frames if self._is_users(frame)), None)

    def here(self) -> Place | None:
        return self.innermost(traceback.walk_stack(sys._getframe()))

    def frames(self) -> list[FrameType]:
        """List the running functions that are the user's, innermost first."""
        return [frame for frame, _ in traceback.walk_stack(sys._getframe()) if self._is_users(frame)]

    def raiser(self, error: BaseException) -> Place | None:
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            return _place(error.filename, error.lineno)
        return self.innermost(reversed(list(traceback.walk_tb(error.__traceback__))))

    def owns(self, function: Any) -> bool:
        function = inspect.unwrap(function)
        return hasattr(function, "__code__") and self._owns(function.__module__ or "", function.__code__.co_filename)

    def _is_users(self, frame: FrameType) -> bool:
        return self._owns(_module(frame), frame.f_code.co_filename)

    def _owns(self, module: str, file: str) -> bool:
        package = module.partition(".")[0]
        if package in _FRAMEWORKS or package == "lightning_hpu_command":
            return False
        return package in self._packages or not is_installed(file)


@cache
def is_installed(file: str) -> bool:
    return file.startswith("<frozen") or Path(file).is_relative_to(_STANDARD_LIBRARY) or bool(installed_path(file))


@cache
def installed_path(file: str) -> Path | None:
    """Return the file's path from its package's name on, if it belongs to an installed package."""
    path = Path(file)
    for folder in path.parents:
        within = path.relative_to(folder)
        if folder.name in _INSTALLED or (str(folder) in sys.path and within.as_posix() in _recorded(folder)):
            return within
    return None


@cache
def _recorded(folder: Path) -> set[str]:
    """Return the files that `pip install --target` has put into a folder."""
    records = (record.read_text(encoding="utf-8", errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0] for text in records for line in text.splitlines()}


def definition(function: Any, mentioning: Container[str] = ()) -> Place:
    """The line of the function that assigns one of these names, else the last that uses one, else its first."""
    code = inspect.unwrap(function).__code__
    starts = dict(dis.findlinestarts(code))
    found = line = code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opcode in dis.hasname and instruction.argval in mentioning:
            found = line
            if instruction.opname == "STORE_ATTR":
                break
    return _place(code.co_filename, found)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _place(file: str, line: int) -> Place:
    return Place(file if file.startswith("<") else os.path.abspath(file), line)
