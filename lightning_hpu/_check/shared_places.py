"""The few places where a script's writes are real, or outlast one run. Each pattern covers all that lies below it."""

import os
import re
import sysconfig
from pathlib import Path

_IN_THE_HUB = ("models--*", "datasets--*", "spaces--*")


def shared() -> list[str]:
    """List where every change is real. None holds a file of the user's. Devices and pipes work wherever they are."""
    mounts = (line.split() for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines())
    huge_pages = [Path(place) for _, place, kind, *_ in mounts if kind == "hugetlbfs"]
    libraries = {_pattern(Path(sysconfig.get_path(name))) for name in ("stdlib", "purelib", "platlib")}
    folders = [Path("/proc"), Path("/sys"), *huge_pages, _hub() / ".locks", our_builds()]
    return [*map(_pattern, folders), *(f"{library}/*__pycache__" for library in libraries)]


def caches() -> list[str]:
    """List where new files are real, so that a model is downloaded once. What was there before is protected."""
    return [*(f"{_pattern(_hub())}/{entry}" for entry in _IN_THE_HUB), _pattern(_torch() / "hub" / "checkpoints")]


def kept() -> list[str]:
    """List the other caches. Writes to them are private, but the command's later runs see them."""
    named = [_named(name, _cache()) for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_EXTENSIONS_DIR")]
    folders = [Path.home() / ".cache", _cache(), _hugging_face(), _torch(), *named]
    outside = [folder for folder in folders if not Path.cwd().is_relative_to(folder.resolve())]
    return [*map(_pattern, outside), *(f"*/{entry}" for entry in _IN_THE_HUB)]  # the script may name its own hub cache


def our_builds() -> Path:
    """Return the folder of the emulator's core and of the tracer."""
    return _named("TORCH_EXTENSIONS_DIR", _cache() / "torch_extensions") / "lightning_hpu"


def _cache() -> Path:
    return _named("XDG_CACHE_HOME", Path.home() / ".cache")


def _hugging_face() -> Path:
    return _named("HF_HOME", _cache() / "huggingface")


def _hub() -> Path:
    return _named("HF_HUB_CACHE", _hugging_face() / "hub")


def _torch() -> Path:
    return _named("TORCH_HOME", _cache() / "torch")


def _named(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _pattern(path: Path) -> str:
    return re.sub(r"([*?\[\\])", r"\\\1", str(path.resolve()))
