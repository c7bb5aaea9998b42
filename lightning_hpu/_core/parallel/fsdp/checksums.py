"""Sums a batch up in one number, which is the same in every process that holds the same values."""

import dataclasses
import datetime
import zlib
from collections import deque
from collections.abc import Iterable, Mapping, Set
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hpu._core import batches

_PRINTABLE = (str, Number, Enum, PurePath, UUID, range, slice, datetime.date, datetime.time, datetime.timedelta)


def checksum(value: Any, *, reads_card: bool = False, opens_objects: bool = True) -> int:
    """Return a checksum of the tensors, arrays, strings and numbers in a value.

    Args:
        reads_card: Include the tensors on a card, which makes the host wait for it.
        opens_objects: Include the attributes of objects that are no containers, but not of such objects within them.
    """
    within: set[int] = set()

    def visit(item: Any, opens: bool) -> int:
        if isinstance(item, _PRINTABLE):
            return zlib.crc32(repr(item).encode())
        if isinstance(item, bytes | bytearray):
            return zlib.crc32(item)
        if isinstance(item, Tensor):
            is_read = not (isinstance(item, DTensor) or item.is_meta) and (item.is_cpu or reads_card)
            return _of_tensor(item.detach().cpu()) if is_read else 0
        if id(item) in within or isinstance(item, type | nn.Module):
            return 0
        within.add(id(item))
        result = visit_parts(item, opens)
        within.remove(id(item))
        return result

    def visit_parts(item: Any, opens: bool) -> int:
        # Sets, and the dicts that are made from them, have another order in each process.
        if isinstance(item, Mapping):
            return _joined(sorted(visit(pair, opens) for pair in item.items()))
        if isinstance(item, Set):
            return _joined(sorted(visit(part, opens) for part in item))
        if isinstance(item, list | tuple | deque):
            return _joined(visit(part, opens) for part in item)
        if hasattr(type(item), "__array__") or hasattr(type(item), "__array_interface__"):  # also images and tables
            array = np.asarray(item)
            return _joined([*array.shape, visit(array.tolist() if array.dtype.hasobject else array.tobytes(), opens)])
        if dataclasses.is_dataclass(item) or callable(getattr(type(item), "to", None)):
            return visit(batches.attributes(item), opens)
        return visit(batches.attributes(item), False) if opens and not callable(item) else 0

    return visit(value, opens_objects)


def _of_tensor(tensor: Tensor) -> int:
    if tensor.is_nested:
        return _joined(map(_of_tensor, tensor.unbind()))
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        return _joined(map(_of_tensor, (entries.indices(), entries.values())))
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return _joined([*tensor.shape, zlib.crc32(flat.view(torch.uint8).numpy().data)])


def _joined(numbers: Iterable[int]) -> int:
    return zlib.crc32(repr(list(numbers)).encode())
