"""A case of the self-test, and how one is run."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from lightning_hpu import emulator
from lightning_hpu._core import bridge, kernels
from lightning_hpu._core.cards import require_card
from lightning_hpu._core.processes import ProcessError, for_ranks, in_forks
from lightning_hpu.pytorch.accelerator import HPUAccelerator

EAGER, LAZY, BOTH = ("eager",), ("lazy",), ("eager", "lazy")

_SECONDS = 300
_RESET_SECONDS = 10
_OF_THE_USERS_RUNS = (bridge.BF16_OPS, bridge.FP32_OPS, "LIGHTNING_HPU_GAUDI_CONFIG")


@dataclass(frozen=True)
class Case:
    """`run` raises if the claim is false, and may return a remark. `prepare` runs before the bridge loads.

    Without `fixes` it meets the bare card.
    """

    name: str
    claim: str
    run: Callable[[], Any]
    modes: tuple[str, ...] = BOTH
    ranks: int = 1
    needs: str = ""
    prepare: Callable[[], Any] | None = None
    fixes: bool = True


class Outcome(NamedTuple):
    status: str  # passed, FAILED or skipped
    remark: str = ""
    output: str = ""


def expect(actual: Any, expected: Any) -> None:
    if actual != expected:
        raise AssertionError(f"expected {expected}, but got {actual}")


@contextmanager
def refused(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        return
    raise AssertionError(f"{what} was not refused")


def _count_cards() -> int:
    require_card()
    bridge.hpu().init()
    return HPUAccelerator.auto_device_count()


START = Case("start", "The bridge loads, and a card is free.", _count_cards)


def run_case(case: Case, mode: str, environment: Mapping[str, str], cards: int) -> Outcome:
    if case.ranks > cards:
        return Outcome("skipped", f"needs {case.ranks} cards")
    if case.needs and not find_spec(case.needs):
        return Outcome("skipped", f"needs {case.needs}")
    outcome = _attempt(case, mode, environment)
    if outcome.status == "FAILED" and "acquire failed" in outcome.remark:
        time.sleep(_RESET_SECONDS)  # the driver may still be resetting the card of the case before
        outcome = _attempt(case, mode, environment)
    return outcome


def _attempt(case: Case, mode: str, environment: Mapping[str, str]) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "output")
        log.touch()
        try:
            remarks = in_forks(partial(_run_rank, case, log), _ranks(environment, mode, case.ranks), _SECONDS)
        except ProcessError as error:
            raised = sorted(log.parent.glob("*.error"), key=os.path.getmtime)
            remark = raised[0].read_text() if raised else str(error)
            return Outcome("FAILED", remark, log.read_text(errors="replace"))
    return Outcome("passed", str(remarks[0] or ""))


def _ranks(environment: Mapping[str, str], mode: str, count: int) -> list[dict[str, str]]:
    shared = {name: value for name, value in environment.items() if name not in _OF_THE_USERS_RUNS}
    return for_ranks(shared | {bridge.MODE: str(int(mode == "lazy"))}, count)


def _run_rank(case: Case, log: Path) -> Any:
    os.chdir(log.parent)
    sys.stdout = sys.stderr = output = log.open("a", buffering=1)
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    try:
        os.environ[kernels.VARIABLE] = str(int(case.fixes))
        if case.prepare:
            case.prepare()
        emulator.emulate_if_asked()
        bridge.load()
        return case.run()
    except Exception as error:
        log.with_name(f"{os.getpid()}.error").write_text(f"{type(error).__name__}: {error}")
        raise
