"""What `run`, `check`, `estimate` and `tune` are given to run: a script, a module, or an installed program."""

import importlib.util
import os
import shutil
import sys
import sysconfig
import types
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple


class Program(NamedTuple):
    """`target` is a script's absolute path, or a module's name. An installed program is the script that pip wrote."""

    target: str
    is_module: bool

    @classmethod
    def find(cls, name: str, *, is_module: bool) -> "Program":
        """Look for it, and import none of it."""
        if is_module:
            top = name.partition(".")[0]
            if not (top and (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top))):
                raise FileNotFoundError(f"There is no module {name}, in this folder or among the installed ones.")
            return cls(name, is_module)
        if os.path.isfile(name):
            return cls(os.path.abspath(name), is_module)
        if not (path := shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))):
            raise FileNotFoundError(f"There is no script at {name}, and no program of that name. For a module, use -m.")
        with open(path, "rb") as file:
            start = file.read(512)
        if not (start.startswith(b"#!") and b"python" in start):
            raise ValueError(f"{path} is no Python program. Name the script that it starts, or its module with -m.")
        return cls(os.path.abspath(path), is_module)

    def run(self, restart_by: ModuleSpec | None = None) -> None:
        """Run it as `__main__`, as Python would.

        Lightning and multiprocessing start further processes by the spec of `__main__`. `restart_by` is shown to them,
        while the program's relative imports go by its own.
        """

        class Main(types.ModuleType):
            __spec__ = property(lambda self: restart_by or vars(self)["__spec__"])

        code, names = self._load()
        main = sys.modules["__main__"] = Main("__main__")
        vars(main).update(names)
        exec(code, vars(main))

    def run_in_worker(self, namespace: dict[str, Any]) -> None:
        """Define its names for a worker that multiprocessing has spawned, which keeps the spec that it came by."""
        code, names = self._load()
        if not (self.is_module and names["__spec__"].name.endswith(".__main__")):  # those need no guard, in Python too
            namespace.update(names, __spec__=namespace["__spec__"])
            exec(code, namespace)

    def _load(self) -> tuple[types.CodeType, dict[str, Any]]:
        """Set the start of `sys.path` and `sys.argv`, and give the code with the names that it starts with."""
        if not self.is_module:
            sys.path.insert(0, str(Path(self.target).resolve().parent))
            sys.argv[0] = self.target
            return compile(Path(self.target).read_bytes(), self.target, "exec"), {"__file__": self.target}
        sys.path.insert(0, os.getcwd())
        spec: Any = importlib.util.find_spec(self.target)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{self.target}.__main__")
        if spec is None:
            raise SystemExit(f"lightning-hpu: {self.target} is no module, and no package with a __main__.py.")
        sys.argv[0] = spec.origin
        return spec.loader.get_code(spec.name), {"__file__": spec.origin, "__package__": spec.parent, "__spec__": spec}
