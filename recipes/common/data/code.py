"""Digests of the code that prepares data, so that nothing in the cache outlives a change to it."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import inspect
import marshal
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_RECIPES = Path(__file__).parents[2]
_LIBRARIES = ("datasets", "jinja2", "pandas", "pillow", "pyarrow", "tokenizers", "transformers")
_OWN = ("lightning_hpu", "lightning_hpu_recipes")


@cache
def of_recipes() -> list[str]:
    """Describe the recipes' source, and the libraries that they read and tokenize with."""
    return [_digest(sorted(_RECIPES.rglob("*.py"))), *map(_version, _LIBRARIES)]


def of_subclass(kind: type, base: type) -> str:
    """Digest a user's subclass of `base`: its methods, its file, and the user's files that this imports."""
    classes = [each for each in kind.__mro__ if issubclass(each, base) and each.__module__.split(".")[0] not in _OWN]
    methods = (method for each in classes for method in vars(each).values() if inspect.isfunction(method))
    # A notebook has no file. Later versions of `marshal` are not stable.
    digest = hashlib.sha256(b"".join(marshal.dumps(one.__code__.replace(co_filename=""), 2) for one in methods))
    modules = (sys.modules.get(each.__module__) for each in classes)
    files = [Path(name) for module in modules if (name := getattr(module, "__file__", None)) and Path(name).is_file()]
    packages = (each.__module__.split(".")[0] for each in classes)
    files = list(dict.fromkeys([*files, *(file for package in packages for file in _source_of(package))]))
    for path in files:
        imported = (file for package in _imports(path) for file in _source_of(package) if not _is_installed(file))
        files += [file for file in dict.fromkeys(imported) if file not in files]
    return digest.hexdigest() + _digest(files)


def _imports(path: Path) -> list[str]:
    names = []
    with suppress(SyntaxError):  # such a file is never imported
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return sorted({name.split(".")[0] for name in names} - {*_OWN, *sys.stdlib_module_names})


def _source_of(package: str) -> Iterator[Path]:
    with suppress(ValueError):  # a module that no file holds
        if spec := importlib.util.find_spec(package):
            if spec.origin and spec.origin.endswith(".py"):
                yield Path(spec.origin)
            for folder in map(Path, spec.submodule_search_locations or ()):
                yield from () if _is_installed(folder) else sorted(folder.rglob("*.py"))


def _is_installed(path: Path) -> bool:
    homes = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return "site-packages" in path.parts or any(map(path.is_relative_to, homes))


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # Pillow comes with one recipe only
        return ""
