"""Has the bridge keep its compiled graphs, which it calls recipes, on disk for later runs and for the other ranks.

The bridge reads its variable as a process acquires a card. It locks each entry, and drops the oldest of a full folder.
"""

import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info

from lightning_hpu._core import bridge

VARIABLE = "PT_HPU_RECIPE_CACHE_CONFIG"
OLDER_VARIABLE = "PT_RECIPE_CACHE_PATH"
SWITCH = "LIGHTNING_HPU_RECIPE_CACHE"

_NAME = "lightning_hpu-recipes"
_MOST_MB, _LEAST_MB = 8192, 1024  # the bridge hangs on a recipe that is larger than its folder's limit
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay", "tmpfs"}
_MOUNTS = Path("/proc/self/mounts")
# Such variables change what a graph compiles to, as that for the form of GELU does, but not the name of its entry.
_COMPILER_PREFIXES = ("PT_", "GC_", "ENABLE_", "DISABLE_", "HABANA_PROFILE")
_NOT_IN_KEY = (VARIABLE, bridge.MODE)
_NO_PLACE = (
    "not kept, since neither the cache folder nor the temporary folder is private, writable and on a local disk with"
    f" 4 GB free. Name such a folder in XDG_CACHE_HOME, or set {SWITCH}=0"
)

_in_use = ExitStack()  # the locks that keep other processes from removing our folder


def prepare(card: str) -> None:
    """Name a folder to the bridge, unless the user has named one or turned this off. Call it before taking a card."""
    if _is_ours():  # from an earlier call or from a parent, whose settings may differ
        del os.environ[VARIABLE]
    if _users_own() or _is_off() or bridge.may_freeze_weights():
        return
    for root in _roots():
        with suppress(OSError):
            root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            root.mkdir(mode=0o700, exist_ok=True)
            if _is_private(root):  # again, since another user may have been quicker
                _use(root / _key(card))
                return
    _say_once(f"Compiled recipes are {_NO_PLACE}.")


def describe(card: str) -> str:
    """Say where a run would keep its recipes, without creating anything."""
    if variable := _users_own():
        return f"as {variable} says"
    if _is_off():
        return f"not kept ({SWITCH}={os.environ[SWITCH]})"
    return next((f"kept in {root / _key(card)}" for root in _roots()), _NO_PLACE)


def _is_ours() -> bool:
    return bool(re.search(rf"/{_NAME}-\d+/\w+/,false,\d+$", os.environ.get(VARIABLE, "")))


def _users_own() -> str | None:
    """Return the variable by which the user has named a folder, if they have."""
    if VARIABLE in os.environ and not _is_ours():
        return VARIABLE
    return OLDER_VARIABLE if OLDER_VARIABLE in os.environ else None


def _is_off() -> bool:
    return os.environ.get(SWITCH, "").lower() in ("0", "false", "off", "no")


@cache
def _say_once(message: str) -> None:
    rank_zero_info(message)


def _key(card: str) -> str:
    """Name the folder for this software, card and mode, and for the compiler's settings."""
    settings = sorted(
        item for item in os.environ.items() if item[0].startswith(_COMPILER_PREFIXES) and item[0] not in _NOT_IN_KEY
    )
    facts = bridge.version(), str(torch.__version__), card, bridge.is_lazy(), settings
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


# Where the folders lie


def _roots() -> Iterator[Path]:
    """Yield the places that would do, the best first."""
    for find in (lambda: os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), tempfile.gettempdir):
        with suppress(OSError):
            root = Path(os.path.realpath(base := find()), f"{_NAME}-{os.getuid()}")
            nearest = next(filter(os.path.exists, (root, *root.parents)))
            is_named_well = os.path.isabs(base) and "," not in str(root)  # the variable is split at commas
            has_room = os.access(nearest, os.W_OK) and _limit_mb(nearest) >= _LEAST_MB
            if is_named_well and has_room and _is_private(root) and _file_system(root) in _LOCAL:
                yield root


def _is_private(root: Path) -> bool:
    """Tell whether nobody else can have filled this folder, or can replace it. A recipe is code for the card."""
    trusted = {os.getuid(), 0, os.stat("/").st_uid}
    for above in map(os.lstat, filter(os.path.lexists, root.parents)):
        is_open = above.st_mode & 0o022 and not above.st_mode & stat.S_ISVTX
        if above.st_uid not in trusted or is_open:
            return False
    if not os.path.lexists(root):
        return True
    own = root.lstat()
    return stat.S_ISDIR(own.st_mode) and own.st_uid == os.getuid() and not own.st_mode & 0o077


def _file_system(path: Path) -> str:
    """Return the type of the file system that holds this path."""
    rows = (line.split(" ") for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines())
    kinds = {re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[1]): row[2] for row in rows}
    return next((kinds[place] for place in map(str, (path, *path.parents)) if place in kinds), "")


def _limit_mb(folder: Path) -> int:
    """Leave most of the disk free, since a full one would cut an entry short."""
    return min(_MOST_MB, shutil.disk_usage(folder).free // 4 >> 20)


# Using one folder, and removing others


def _use(folder: Path) -> None:
    limit = _limit_mb(folder.parent)
    with _locked(folder.parent, fcntl.LOCK_EX):
        _in_use.close()
        with suppress(FileNotFoundError):
            os.utime(folder)
        _tidy(folder.parent, budget=limit // 2 << 20)
        if _holds_weights(folder):  # another job is putting them there
            return
        folder.mkdir(mode=0o700, exist_ok=True)
        _in_use.enter_context(_locked(folder, fcntl.LOCK_SH))
    # In its inference mode the bridge appends the rank, and the slash keeps that inside.
    os.environ[VARIABLE] = f"{folder}/,false,{limit}"


def _tidy(root: Path, budget: int) -> None:
    """Keep the most recently used folders that fit in `budget` bytes together, and those that are in use."""
    for folder in sorted(root.iterdir(), key=os.path.getmtime, reverse=True):
        with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            size = sum(file.lstat().st_size for file in folder.rglob("*"))
            if 0 < size <= budget and not folder.suffix and not _holds_weights(folder):
                budget -= size
            else:  # renamed first, since the bridge takes what is left of a half-removed entry for an empty graph
                shutil.rmtree(folder.rename(folder.with_suffix(".old")))


def _holds_weights(folder: Path) -> bool:
    """Tell whether the bridge has stored frozen weights here, which it would give to any model of the same shapes."""
    return any(folder.rglob("*const_tensor_*"))


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
