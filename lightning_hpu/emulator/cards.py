"""The cards of the emulated host, and who holds them. A card is a lock file that all of a user's processes see."""

import fcntl
import os
import tempfile
import warnings
from pathlib import Path
from typing import IO

PER_HOST = 8

installed = 0
_held: IO[str] | None = None


def visible_modules() -> list[int] | None:
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    return None if listed is None else [int(module) for module in listed.split(",")]


def is_acquired() -> bool:
    return _held is not None


def acquire() -> None:
    """Take a card by the bridge's rules: the module asked for, or else any free one where that is allowed."""
    visible = visible_modules()
    wanted = os.environ.get("HLS_MODULE_ID")
    if wanted is not None:
        if _take(int(wanted)):
            return
        world_size = int(os.environ.get("WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)
        if visible is not None or installed < world_size:
            cause = "is in use by another process" if 0 <= int(wanted) < installed else "does not exist"
            raise RuntimeError(f"Device acquire failed: module {wanted} {cause}.")
        warnings.warn(f"Device acquire failed for module {wanted}; taking any free card.", stacklevel=1)
    if not any(_take(module) for module in visible or range(installed)):
        raise RuntimeError("Device acquire failed: no card is free.")


def is_busy(module: int) -> bool:
    """Whether another process holds the card. Not for a process that holds one: closing the file would release it."""
    with _open_lock(module) as lock:
        try:
            os.lockf(lock.fileno(), os.F_TEST, 0)
        except OSError:
            return True
    return False


def _open_lock(module: int) -> IO[str]:
    folder = Path(tempfile.gettempdir()) / f"lightning_hpu-cards-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    return (folder / f"node{_node()}-module{module}").open("w")


def _take(module: int) -> bool:
    global _held
    if not 0 <= module < installed:
        return False
    lock = _open_lock(module)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        lock.close()
        return False
    _held = lock
    return True


def _node() -> str:
    """Each node of a job has cards of its own, also when the nodes are rehearsed on one machine."""
    return next((os.environ[name] for name in ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID") if name in os.environ), "0")
