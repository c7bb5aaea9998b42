"""Counts the work and the memory of steps, on the emulator with shapes only."""

import gc
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parameters import of_optimizers
from lightning_hpu.diagnostics import work
from lightning_hpu.diagnostics.estimate import Memory
from lightning_hpu.diagnostics.work import Work


class Meter:
    """Keeps the work since the last `take`, the peak of memory, and the part of it that grows with the batch."""

    def __init__(self) -> None:
        self.peak = self.batch_bytes = 0
        self.unfreezing_bytes = 0  # the gradients and optimizer's state that the frozen weights would add
        self._work = Work()
        self._at_start = 0
        self._gradients: dict[weakref.ref[Any], int] = {}  # their storages at the start of the batch, with the sizes

    def take(self) -> Work:
        """Return the work done since the last call."""
        from lightning_hpu.emulator import shapes

        done, self._work = self._work + work.count(*shapes.take()), Work()
        return done

    def start_batch(self, optimizers: Iterable[Any]) -> None:
        self._note_peak()
        weights = of_optimizers(optimizers)
        with torch_internals.without_subclass_functions():  # or this would count as a use of the gradients
            storages = [_local(weight.grad).untyped_storage() for weight in weights if weight.grad is not None]
        self._gradients = {weakref.ref(one): one.nbytes() for one in storages if one.device.type == "hpu"}
        self._at_start = bridge.hpu().memory_allocated()

    def end_forward(self) -> None:
        """Note the memory that grows with the batch: what is held now, or the peak of a pass without gradients."""
        hpu = bridge.hpu()
        held = hpu.memory_allocated() if torch.is_grad_enabled() else hpu.max_memory_allocated()
        freed = sum(size for storage, size in self._gradients.items() if storage() is None)  # by `zero_grad`
        self.batch_bytes = held - self._at_start + freed

    def _note_peak(self) -> None:
        self.peak = max(self.peak, bridge.hpu().max_memory_allocated())
        bridge.hpu().reset_peak_memory_stats()

    def leave_out(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call it without counting its work. Its memory counts."""
        earlier, result = self.take(), function(*args)
        self.take()
        self._work = earlier
        return result

    # As `Graphs`. Real ones would hide the operators.

    def add_model(self, model: nn.Module) -> None:
        """Leave the model to run as Python."""

    def add(self, step: nn.Module) -> None:
        """Run a step of decoding once for each kind of input, and from then on only count it."""
        torch_internals.route_calls(step, partial(self._repeat, step, {}))

    def remove(self) -> None:
        """Leave the steps as they are, since the process ends with the estimate."""

    def _repeat(self, step: nn.Module, known: dict[Any, tuple[Any, Work]], *inputs: Any) -> Any:
        key = tuple(getattr(value, "shape", value) for value in inputs)
        if key not in known:
            earlier, result = self.take(), torch_internals.call_unrouted(step, *inputs)
            known[key], self._work = (result, self.take()), earlier
        elif not known[key][1].flops:  # it may count tokens, by which the loop ends
            return torch_internals.call_unrouted(step, *inputs)
        self._work += known[key][1]
        return known[key][0]

    # Memory

    def memory(self, optimizers: Iterable[Any], gradient_shards: int) -> Memory:
        self._note_peak()
        modules = [item for item in gc.get_objects() if issubclass(type(item), nn.Module)]
        parameters = {p for module in modules for p in torch_internals.own_parameters(module).values() if p is not None}
        buffers = [buffer for module in modules for buffer in torch_internals.own_buffers(module).values()]
        weights = _storages([*parameters, *buffers])
        stepped = [getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers]
        state = [value for one in stepped for entry in one.state.values() for value in entry.values()]
        masters = [parameter for one in stepped for group in one.param_groups for parameter in group["params"]]
        optimizer = sum(size for key, size in _storages([*state, *masters]).items() if key not in weights)
        on_card = [p for p in parameters if _local(p).device.type == "hpu"]
        trained, frozen = (sum(_local(p).nbytes for p in on_card if p.requires_grad == one) for one in (True, False))
        gradients = trained // gradient_shards if stepped else 0
        self.unfreezing_bytes = frozen * (gradients + optimizer) // trained if trained else 0
        held = sum(weights.values())
        return Memory(held, gradients, optimizer, max(0, self.peak - held - gradients - optimizer))


def _local(tensor: Tensor) -> Tensor:
    held: Any = tensor
    return held.ds_tensor if shards.is_zero_partitioned(held) else shards.local_part(held)


def _storages(values: Iterable[Any]) -> dict[int, int]:
    tensors = (_local(value) for value in values if isinstance(value, Tensor))
    return {torch_internals.storage_key(x): x.untyped_storage().nbytes() for x in tensors if x.device.type == "hpu"}
