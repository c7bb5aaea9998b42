"""Acts on a module as it loads, without loading it."""

import importlib.abc
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], Any]) -> None:
    """Call `action` now if the module is loaded, and otherwise as soon as anyone has imported it."""
    if name in sys.modules:
        action()
        return
    _installed_finder().actions[name].append(action)


def around_import(name: str, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have the module's code run within `context()`, if anyone imports it from now on."""
    _installed_finder().contexts[name] = context


def load_as(name: str, package: Path) -> None:
    """Replace the module `name`, which is being imported, with a new instance of the package in that folder."""
    spec = importlib.util.spec_from_file_location(name, package / "__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _installed_finder() -> "_Finder":
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return _finder


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: defaultdict[str, list[Callable[[], Any]]] = defaultdict(list)
        self.contexts: dict[str, Callable[[], AbstractContextManager[Any]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (fullname not in self.actions and fullname not in self.contexts) or fullname in self._searching:
            return None
        self._searching.add(fullname)
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching.remove(fullname)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                with self.contexts.get(fullname, nullcontext)():
                    execute(module)
                for action in self.actions.pop(fullname, ()):
                    action()

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


_finder = _Finder()
