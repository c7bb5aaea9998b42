"""Compares the collectives of two ranks before each is made, so that a difference is named and nothing hangs."""

import os

import torch.distributed as dist
from torch import Tensor

from lightning_hpu._check.script_runner import ScriptRunner, Stop
from lightning_hpu._core import torch_internals
from lightning_hpu._core.distributed import interception, store
from lightning_hpu._core.distributed.supervision import supervisor
from lightning_hpu.diagnostics.report import Finding, Report
from lightning_hpu.diagnostics.source_lines import Place

_TOPIC = "check"
_FINISHED, _FAILED = "has finished the script", "has failed"
_NOT_FOR_ALL = ("send", "recv", "monitored_barrier")
_ASYMMETRIC = ("gather_", "scatter_", "alltoall_", "alltoall_base_", "barrier")


def leave_together() -> None:
    """Keep rank 0 until the others have come here too, since the store that they may be reading ends with it."""
    ending = store.job_store("script's end")
    ending.set(str(dist.get_rank()), "")
    if dist.get_rank() == 0:
        ending.wait([str(rank) for rank in range(dist.get_world_size())])


class RankComparison:
    """Compares each call with the other rank's. Once they differ, `has_parted` is set and any call ends the script."""

    def __init__(self, runner: ScriptRunner, report: Report) -> None:
        self.has_parted = False
        self._runner, self._report = runner, report
        self._exchange = store.Exchange(_TOPIC)
        self._is_on = os.environ.get("WORLD_SIZE") == "2"

    def install(self) -> None:
        if not self._is_on:
            return
        interception.install()
        interception.guards.append(self._collective)
        store.listeners.append(self._between_batches)
        supervisor.is_wanted = False

    def _collective(self, call: interception.Call) -> None:
        if len(call.ranks) == 2 and not call.name.startswith(_NOT_FOR_ALL):
            tensors = [] if call.name in _ASYMMETRIC else torch_internals.tree_leaves(call.tensors)
            shown = [f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}" for x in tensors if isinstance(x, Tensor)]
            self._meet(f"calls {call.name.strip('_')}" + f" on {', '.join(dict.fromkeys(shown))}" * bool(shown))

    def _between_batches(self, topic: str) -> None:
        if topic != _TOPIC:
            self._meet("goes on to its next batch")

    def finish(self, *, has_failed: bool) -> None:
        if not (self._is_on and dist.is_initialized()):
            return
        if not self.has_parted:
            self._compare(_FAILED if has_failed else _FINISHED)
        leave_together()

    def _meet(self, action: str) -> None:
        if not self.has_parted:
            self._compare(action)
        if self.has_parted:
            raise Stop

    def _compare(self, action: str) -> None:
        both = self._exchange.gather([action, len(self._runner.locator.frames()), self._runner.here()])
        actions = [action for action, _, _ in both]
        self.has_parted = actions[0] != actions[1]
        if self.has_parted and _FAILED not in actions:
            place = Place(*max(both, key=lambda rank: rank[1])[2])  # of the rank that is in the user's own code
            message = f"Rank 0 {actions[0]} while rank 1 {actions[1]}. On cards the job would hang, or mix them up."
            self._report.add(Finding.at(place, "rank_mismatch", message))
