"""Notices an int64 buffer or metric state that has passed 2**31, where a card's arithmetic wraps or saturates.

A wrapped value looks like any other, so each reading is compared with the one before. Sentinels, and ids that are only
copied, must pass.
"""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torchmetrics import Metric, classification

from lightning_hpu._core import library_internals

_INT32 = torch.iinfo(torch.int32)
_NEAR, _FAR_FROM_ZERO = 2**30, 2**24
_LARGEST_COUNT = 2**48  # beyond it lie ids and sentinels
_MOST_ELEMENTS = 2**16  # a larger table is not worth its download
_NO_LARGE_COUNTS = ("num_batches_tracked", "position_ids", "token_type_ids")  # so common models need no reading
# These count true negatives, which soon pass 2**31 with many classes, and never use them.
_IGNORE_TRUE_NEGATIVES = (
    classification.MulticlassAccuracy,
    classification.MulticlassFBetaScore,
    classification.MulticlassPrecision,
    classification.MulticlassRecall,
)


class _Counter(NamedTuple):
    name: str  # within the watched module
    tensor: Tensor
    is_metric_state: bool = False
    ranks: int = 1  # over which it will be summed


class Counters:
    """The int64 buffers and metric states of the watched modules."""

    def __init__(self) -> None:
        self._readings: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()

    def watch(self, module: nn.Module) -> None:
        """Take the module's present values as right."""
        self._readings[module] = _read(list(_counters(module)))

    def check(self) -> None:
        """Call this only where the host waits for the card anyway."""
        for module, earlier in self._readings.items():
            counters = list(_counters(module))
            readings = _read(counters)
            for counter in counters:
                now = readings[counter.name]
                if fault := _fault(counter, earlier.get(counter.name, now), now):
                    raise MisconfigurationException(
                        f"`{counter.name}` of the {type(module).__name__} {fault}, but a card computes int64 in 32"
                        " bits, which end at 2**31. Keep such a count on the host, in a Python int or in a metric that"
                        " stays on the CPU, or reset it more often."
                    )
            earlier.update(readings)


def _counters(root: nn.Module) -> Iterator[_Counter]:
    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        found = [_Counter(prefix + name, buffer) for name, buffer in module.named_buffers(recurse=False)]
        if isinstance(module, Metric):
            ranks = dist.get_world_size() if dist.is_initialized() and module.sync_on_compute else 1
            found += [
                _Counter(
                    prefix + name, state, True, ranks if library_internals.is_yet_to_be_summed(module, name) else 1
                )
                for name, state in module.metric_state.items()
                if isinstance(state, Tensor) and not (name == "tn" and isinstance(module, _IGNORE_TRUE_NEGATIVES))
            ]
        for counter in found:
            is_small = counter.tensor.dtype == torch.int64 and 0 < counter.tensor.numel() <= _MOST_ELEMENTS
            is_dense = counter.tensor.layout == torch.strided and counter.tensor.device.type in ("cpu", "hpu")
            if is_small and is_dense and not counter.name.endswith(_NO_LARGE_COUNTS):
                yield counter


def _read(counters: list[_Counter]) -> dict[str, Tensor]:
    """Copy the values to the host, with one launch and one download for all."""
    flat = {counter.name: counter.tensor.reshape(-1) for counter in counters}
    readings = {name: values.clone() for name, values in flat.items() if values.is_cpu}
    if on_card := {name: values for name, values in flat.items() if not values.is_cpu}:
        joined = torch.cat(list(on_card.values())).cpu()
        readings.update(zip(on_card, joined.split([len(values) for values in on_card.values()]), strict=True))
    return readings


def _fault(counter: _Counter, before: Tensor, now: Tensor) -> str | None:
    if counter.tensor.is_cpu or before.shape != now.shape or (before < 0).any():
        return None
    fits = (now > _INT32.min) & (now <= _INT32.max)
    was_near = (before >= _NEAR) & (before < _INT32.max)
    turned_negative = fits & (now < -_FAR_FROM_ZERO)
    if counter.is_metric_state or len(now) == 1:
        # A count that came past 2**31 from a checkpoint loses its upper half in the first addition.
        was_wide = (before > _INT32.max) & (before < _LARGEST_COUNT)
        is_wrong = turned_negative | (was_wide & fits & (now.abs() > _FAR_FROM_ZERO))
    else:  # it may be a table that is being filled with hashes
        is_wrong = turned_negative & was_near
    is_wrong |= was_near & (now == _INT32.max)
    if is_wrong.any():
        return f"went from {int(before[is_wrong][0]):,} to {int(now[is_wrong][0]):,}"
    if int(now.max()) * counter.ranks > _INT32.max and counter.ranks > 1:
        return f"has reached {int(now.max()):,}, and is to be summed over {counter.ranks} ranks"
    return None
