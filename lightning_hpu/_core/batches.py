"""Guards a batch's 64-bit numbers on their way to a card, which computes in 32 bits.

All of it reads the host's copy, so an ordinary batch costs no launch and no wait.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import MemberDescriptorType
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn

from lightning_hpu._core import bridge
from lightning_hpu._core.rounding import RoundingJudge
from lightning_hpu._core.torch_internals import tree_leaves

_INT32 = torch.iinfo(torch.int32)
_WITHOUT_TENSORS = (str, bytes, int, float, type, nn.Module)  # or without any that belong to a batch
_REMEDY = (
    "Subtract an offset or take a remainder in the data set. Or keep them on the host: as Python numbers, or by"
    " overriding `transfer_batch_to_device`."
)
# What keeps all 64 bits on a card, or reads no value.
_EXACT = {
    *("__get__", "__len__", "__hash__", "size", "dim", "numel", "stride", "element_size", "data_ptr"),
    *("untyped_storage", "storage_offset", "get_device", "record_stream"),
    *("to", "cpu", "tolist", "item", "__int__", "__index__", "__format__", "__repr__", "__reduce_ex__", "__deepcopy__"),
    *("clone", "detach", "contiguous", "long", "copy_", "__setitem__", "cat", "concat", "stack"),
    *("eq", "ne", "__eq__", "__ne__", "equal", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones"),
    *("__getitem__", "select", "narrow", "unbind", "split", "chunk", "view", "reshape", "flatten"),
    *("squeeze", "unsqueeze", "expand", "transpose", "permute", "t"),
    *("all_gather", "all_gather_into_tensor", "broadcast"),
}


class BatchGuard:
    """Refuses float64 that rounding would spoil, and arithmetic on int64 past 2**31."""

    def __init__(self) -> None:
        self._judge = RoundingJudge()

    def move(self, batch: Any, move: Callable[[Any], Any]) -> Any:
        """Return `move(batch)`. What that leaves on the host, or converts, is not judged."""
        given = {path: tensor for path, tensor in named_tensors(batch) if tensor.is_cpu}
        doubles = {path: tensor for path, tensor in given.items() if _has_values(tensor, torch.float64)}
        wide = [path for path, tensor in given.items() if _exceeds_int32(tensor)]
        try:
            moved = move(batch)
        except RuntimeError as error:
            if not (wide and bridge.is_lazy()):
                raise
            raise MisconfigurationException(
                f"`{wide[0]}` holds whole numbers past 2**31, and in lazy mode a card stores int64 in 32 bits."
                f" {_REMEDY} The upload failed with: {error}"
            ) from error
        for path, tensor in named_tensors(moved) if wide or doubles else ():
            if tensor.device.type != "hpu":
                continue
            if path in wide:
                _mark(tensor)
            if tensor.dtype == torch.float64 and path in doubles and (harm := self._judge.harm(path, doubles[path])):
                raise MisconfigurationException(
                    f"`{path}` is float64, which a card holds as float32: {harm}. Subtract an offset or rescale it in"
                    " the data set, such as times from the first time. To accept the rounding, make it float32 there."
                )
        return moved


class _WideIntegers(Tensor):
    """A batch's int64 tensor with values past 2**31. It may be copied and compared for equality, as ids are."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", str(func)), kwargs or {}
        marked: list[Tensor] = [value for value in tree_leaves((args, kwargs)) if type(value) is cls]
        for tensor in marked:
            tensor.__class__ = Tensor
        try:
            is_question = name.lstrip("_").startswith(("is_", "has_"))
            if not (is_question or name in _EXACT) or (name == "to" and _narrows(func, args, kwargs)):
                # A part of the tensor, such as a column of labels, may be harmless. It then stays a plain tensor.
                marked = [tensor for tensor in marked if _exceeds_int32(tensor.cpu())]
                if marked:
                    raise MisconfigurationException(
                        f"`{name}` got a batch's whole numbers past 2**31, but a card computes int64 in 32 bits."
                        f" {_REMEDY}"
                    )
            result = func(*args, **kwargs)
        finally:
            for tensor in marked:
                tensor.__class__ = cls
        for value in tree_leaves(result) if marked and name != "tolist" else ():
            _mark(value)
        return result


def _narrows(to: Callable[..., Tensor], args: Any, kwargs: Any) -> bool:
    """Whether this call of `Tensor.to` makes another type on the card."""
    result = to(args[0].new_empty(0), *args[1:], **kwargs)
    return result.device.type == "hpu" and result.dtype != torch.int64


def _mark(value: Any) -> None:
    if type(value) is Tensor and value.dtype == torch.int64 and value.device.type == "hpu":
        value.__class__ = _WideIntegers


def _has_values(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def _exceeds_int32(tensor: Tensor) -> bool:
    if not _has_values(tensor, torch.int64):
        return False
    least, most = tensor.aminmax()
    return int(least) < _INT32.min or int(most) > _INT32.max


def named_tensors(batch: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor of a batch, with the expression that names it."""
    return (("".join(path), tensor) for path, tensor in _walk(batch, (name,), set()))


def batch_size(batch: Any) -> int | None:
    """Return the length of the batch's outermost tensor, or of a list of records. Inner ones may be a graph's nodes."""
    if tensors := sorted(_walk(batch, ("batch",), set()), key=lambda found: len(found[0])):
        return next((len(tensor) for _, tensor in tensors if tensor.dim()), 1)
    return len(batch) if isinstance(batch, list) and all(isinstance(row, Mapping | str) for row in batch) else None


def _walk(value: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
        return
    if isinstance(value, _WITHOUT_TENSORS) or id(value) in seen:
        return
    parts = _parts(value)
    is_container = parts is not None
    # Lightning moves an object by its `to`, and the user's hook may move the batch itself. Any other object, such as
    # a tokenizer or the data set, stays on the host.
    if not (is_container or len(path) == 1 or callable(getattr(type(value), "to", None))):
        return
    seen.add(id(value))
    for step, item in attributes(value) if parts is None else parts:
        yield from _walk(item, (*path, step), seen)
    if is_container:  # Lightning copies it once for each place that it has
        seen.remove(id(value))


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    """Return the items of a container that Lightning takes apart, or None for any other object."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return [(f".{name}", item) for name, item in value._asdict().items()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value) if not isinstance(item, _WITHOUT_TENSORS)]
    if dataclasses.is_dataclass(value):
        return attributes(value)
    return None


def attributes(value: Any) -> list[tuple[str, Any]]:
    """Return what an object holds in its slots and its `__dict__`. No property is evaluated."""
    members = (member for kind in reversed(type(value).__mro__) for member in vars(kind).items())
    slots = {name: getattr(value, name, None) for name, member in members if isinstance(member, MemberDescriptorType)}
    return [(f".{name}", item) for name, item in (slots | getattr(value, "__dict__", {})).items()]
