"""Has the optimizer pass over parameters without a gradient, though ZeRO hands it many parameters as one flat tensor.

A partition with such a parameter is cut into runs of neighbours that have taken the same steps. The optimizer gets a
view of each run that has gradients. The runs share the partition's flat state, and each keeps its own scalars, such
as Adam's step count. They stand in the optimizer's state, so DeepSpeed saves and restores them.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor

from lightning_hpu._core.parallel.zero import _internals
from lightning_hpu._core.patching import replaced

RUNS = "runs"  # maps the start of each run to its scalars, or to None before its first step


class Skipping:
    """Steps only some of the parameters of an engine."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._partitions = {id(partition.master): partition for partition in _internals.partitions(engine)}

    @contextmanager
    def only(self, used: set[int]) -> Iterator[None]:
        """Within this context, a step leaves alone the weights and the state of all parameters but these, by id."""
        marks = {key: _marks(partition, used) for key, partition in self._partitions.items()}
        unmet = {key for key in marks if not all(marks[key].values())}
        with ExitStack() as stack:
            for optimizer in _internals.inner_optimizers(self._engine):
                stack.enter_context(replaced(optimizer, "step", partial(self._step, optimizer, marks, unmet)))
            yield
        if unmet and self._engine.was_step_applied():
            raise MisconfigurationException(
                "A parameter has no gradient, but with this config DeepSpeed steps outside its PyTorch optimizer, and"
                ' has moved it. Use a plain "offload_optimizer", or freeze that parameter before `fit`.'
            )

    def _step(
        self,
        optimizer: Any,
        marks: dict[int, dict[int, bool]],
        unmet: set[int],
        stock: Callable[..., Any],
        **options: Any,
    ) -> Any:
        groups, state = optimizer.param_groups, optimizer.state
        masters = [master for group in groups for master in group["params"] if id(master) in marks]
        cut = {id(master) for master in masters if id(master) in unmet or RUNS in state.get(master, ())}
        if not cut:
            return stock(**options)
        unmet -= cut
        options, owes_upload = _internals.without_copy_back(options)
        runs, copies = [], []
        for group in groups:
            own = [run for m in group["params"] if id(m) in cut for run in _cut(m, state[m], marks[id(m)])]
            whole = [master for master in group["params"] if id(master) not in cut]
            # A group for each run, since DeepSpeed's FusedAdam takes one step count for a whole group.
            copies += [(group, group | {"params": params}) for params in (whole, *([r.view] for r in own)) if params]
            runs += own
        state.update({run.view: run.state() for run in runs})
        optimizer.param_groups = [stepped for _, stepped in copies]
        try:
            stock(**options)
        finally:
            optimizer.param_groups = groups
            for run in runs:
                run.keep(state.pop(run.view))
        for group, stepped in copies:  # some optimizers count their steps there
            group.update(stepped | {"params": group["params"]})
        for key in cut if owes_upload else ():
            self._partitions[key].weights.data.copy_(self._partitions[key].master.data)
        return None


def _marks(partition: _internals.Partition, used: set[int]) -> dict[int, bool]:
    """Map each place at which a partition turns from used to unused, or back, to whether it is used from there on."""
    places = sorted(
        (start, id(parameter) in used)
        for parameter, start in zip(partition.parameters, partition.starts, strict=True)
        if start is not None
    )
    turns = {start: is_used for (_, was_used), (start, is_used) in pairwise(places) if is_used != was_used}
    return {0: places[0][1] if places else True} | turns


class _Run:
    """A range of a flat partition, which the optimizer takes for a parameter of its own."""

    def __init__(self, master: Tensor, state: dict[str, Any], start: int, stop: int) -> None:
        assert master.grad is not None
        self._master, self._state, self._range = master, state, slice(start, stop)
        self.view = master.detach()[self._range]
        self.view.grad = master.grad[self._range]
        self._views = {key: value[self._range] for key, value in state.items() if _is_elementwise(value, master)}

    def state(self) -> dict[str, Any]:
        scalars = self._state[RUNS][self._range.start]
        return {} if scalars is None else self._views | scalars

    @torch.no_grad()
    def keep(self, stepped: dict[str, Any]) -> None:
        """Take over the state that the optimizer has made or changed."""
        scalars = {key: value for key, value in stepped.items() if not _is_elementwise(value, self.view)}
        for key in stepped.keys() - scalars.keys():
            if key not in self._state:
                self._state[key] = stepped[key].new_zeros(self._master.shape)
            if stepped[key] is not self._views.get(key):
                self._state[key][self._range].copy_(stepped[key])
        self._state[RUNS][self._range.start] = scalars
        self._state.update(scalars)  # unused from now on, but `load_state_dict` looks for a step count there


def _cut(master: Tensor, state: dict[str, Any], marks: dict[int, bool]) -> list[_Run]:
    """Cut a partition at the marks too, and return the runs to step."""
    if marks == {0: False}:
        return []
    if RUNS not in state:
        scalars = {key: value for key, value in state.items() if not _is_elementwise(value, master)}
        state[RUNS] = {0: copy.deepcopy(scalars) if state else None}
    scalars_at, runs, is_used = state[RUNS], [], False
    starts = sorted(scalars_at.keys() | marks.keys())
    for before, start in pairwise(starts):
        if start not in scalars_at:
            scalars_at[start] = copy.deepcopy(scalars_at[before])
    for start, stop in pairwise([*starts, master.numel()]):
        if is_used := marks.get(start, is_used):
            runs.append(_Run(master, state, start, stop))
    return runs


def _is_elementwise(value: Any, weights: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == weights.shape
