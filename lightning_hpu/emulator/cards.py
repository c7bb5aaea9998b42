"""The cards of the emulated host, and who holds them. Each job has a host of its own, which all its processes see."""

import hashlib
import os
import socket
import uuid
import warnings
from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    memory_bytes: int
    largest_e4m3: float


KINDS = {"gaudi2": Kind("GAUDI2", 96 << 30, 240.0), "gaudi3": Kind("GAUDI3", 128 << 30, 448.0)}
PER_HOST = 8

_HOST = "LIGHTNING_HPU_EMULATED_HOST"
# What the ranks of one job have in common when mpirun, srun or torchrun starts them, by a variable that each sets.
_LAUNCHERS = {
    "PMIX_NAMESPACE": ("PMIX_NAMESPACE",),
    "OMPI_MCA_ess_base_jobid": ("OMPI_MCA_ess_base_jobid",),
    "SLURM_STEP_ID": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    **dict.fromkeys(("RANK", "LOCAL_RANK"), ("MASTER_ADDR", "MASTER_PORT")),
}

installed = 0
kind = KINDS["gaudi2"]
_held: socket.socket | None = None


def install(count: int, of_kind: Kind) -> None:
    """Join the host of this job. The processes that this one starts inherit it."""
    global installed, kind
    installed, kind = count, of_kind
    os.environ.setdefault(_HOST, _job())


def _job() -> str:
    for sign, names in _LAUNCHERS.items():
        if sign in os.environ and names[-1] in os.environ:
            return ":".join(os.environ.get(name, "") for name in names)
    return uuid.uuid4().hex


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
    claim = _claim(module)
    if claim is not None:
        claim.close()
    return claim is None


def _take(module: int) -> bool:
    global _held
    _held = _claim(module) if 0 <= module < installed else None
    return _held is not None


def _claim(module: int) -> socket.socket | None:
    """A card is a name in Linux's abstract socket namespace, which is freed with its holder and leaves no file."""
    card = f"{os.getuid()} {os.environ[_HOST]} {_node()} {module}"
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0lightning_hpu-{hashlib.sha256(os.fsencode(card)).hexdigest()}")
    except OSError:
        claim.close()
        return None
    return claim


def _node() -> str:
    """Each node of a job has cards of its own, also when the nodes all run on one machine."""
    return next((os.environ[name] for name in ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID") if name in os.environ), "0")
