"""Keeps two jobs out of one folder."""

import fcntl
import itertools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import RecipeError

_JOB = "LIGHTNING_HPU_JOB"
_OF_A_RANK = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_OF_A_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")


@contextmanager
def new_run_folder(recipe: str) -> Iterator[Path]:
    """A name that all ranks of this job find, and no other job. The folder is made once all ranks have started."""
    root, inherited = Path(os.environ.get("LIGHTNING_HPU_RUNS", "runs")), os.environ.get(_JOB)
    job = os.environ[_JOB] = inherited or _new_job()
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path, claim = root / f"{recipe}-{number}", root / f".{recipe}-{number}.claim"
        with suppress(FileExistsError, FileNotFoundError):
            if not path.exists() and not claim.is_symlink():
                claim.symlink_to(job)  # atomic, with its content
        with suppress(FileNotFoundError):
            if os.readlink(claim) == job and not path.exists():
                break
    try:
        yield path
    finally:
        claim.unlink(missing_ok=True)
        if not inherited:
            del os.environ[_JOB]
        with suppress(OSError):
            root.rmdir()  # if the command was refused, and the folder is empty


def _new_job() -> str:
    if any(name in os.environ for name in _OF_A_RANK):  # a launcher has started the ranks
        return "job:" + ":".join(os.environ.get(name, "") for name in _OF_A_JOB)
    return uuid.uuid4().hex


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with the process, and loader workers do not inherit it."""
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise RecipeError(f"Another job is at work in {folder}. Wait, or pass another `--output_dir`.") from None
        yield
