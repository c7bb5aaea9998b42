"""Looks at the values of a step: whole numbers past 32 bits, NaN and infinity, and what 16 bits or FP8 get wrong."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hpu._core import torch_internals
from lightning_hpu._core.stalls import flattened
from lightning_hpu.diagnostics.source_lines import Origin

_INT32 = torch.iinfo(torch.int32)
_GROWING = {"add", "sub", "rsub", "mul", "pow", "sum", "prod", "cumsum", "cumprod", "addcmul"}
_CONSTANTS = {"full", "full_like", "new_full", "fill", "scalar_tensor", "masked_fill", "where", "constant_pad_nd"}
_UNWRITTEN = ("empty", "new_empty", "resize", "set", "record_stream")
# An operator is at fault if its error is above this share of its result, and so many times that of its inputs.
_LARGE_ERROR, _JUMP = 0.3, 5
_FEWEST_NUMBERS = 8  # a few sums may be near zero by chance


class Cause(NamedTuple):
    origin: Origin | None
    message: str


def on_card(values: Any) -> list[Tensor]:
    return [value for value in flattened(values) if is_plain(value) and value.device.type == "hpu"]


def is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not torch_internals.is_transformed(value) and value.numel() > 0


def _name(op: Any) -> str:
    return str(op.overloadpacket.__name__).removesuffix("_")


def overflow(op: Any, args: Any, kwargs: Any) -> float | None:
    """Before the operator runs: the largest whole number that it takes or gives, if that is past 32 bits."""
    tensors = on_card((*args, *kwargs.values()))
    if _name(op) in _GROWING and tensors and all(tensor.dtype == torch.int64 for tensor in tensors):
        host_args, host_kwargs = torch_internals.tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), (args, kwargs))
        exact = op(*host_args, **host_kwargs)
        return too_large([exact, *tensors]) if exact.dtype == torch.int64 else None
    return None


def too_large(tensors: list[Tensor]) -> float | None:
    sizes = [int(end) for x in tensors if x.dtype == torch.int64 and x.numel() for end in x.cpu().aminmax()]
    return next((size for size in sizes if not _INT32.min <= size <= _INT32.max), None)


class NotFinite:
    """Follows each NaN and infinity back to the operator that made the first. A mask's infinity is no fault."""

    def __init__(self) -> None:
        self._causes: dict[int, Cause] = {}  # by storage

    def note(self, op: Any, inputs: list[Tensor], outputs: list[Tensor], describe: Callable[[], Cause]) -> None:
        if op.is_view:
            return
        earlier = next(filter(None, map(self._cause, inputs)), None) if self._causes else None
        for output in (output for output in outputs if output.is_floating_point() and output.element_size() > 1):
            key = torch_internals.storage_key(output)
            state = "" if _name(op).startswith(_UNWRITTEN) else _state(output)
            if not state:
                if not torch_internals.is_mutable(op) or output.nbytes == output.untyped_storage().nbytes():
                    self._causes.pop(key, None)
            elif earlier:
                self._causes[key] = earlier
            elif state == "NaN" or not (_name(op) in _CONSTANTS or _is_handed_on(op, inputs)):
                origin, description = describe()
                self._causes[key] = Cause(origin, f"{description} gives {state}, which reaches the loss.")
            else:
                self._causes.pop(key, None)

    def _cause(self, tensor: Tensor) -> Cause | None:
        cause = self._causes.get(torch_internals.storage_key(tensor))
        return cause if cause and _state(tensor) else None

    def of_loss(self, loss: Tensor) -> Cause | None:
        return (self._cause(loss) or Cause(None, "The loss is not finite.")) if _state(loss) else None


def _state(tensor: Tensor) -> str:
    values = tensor.detach()
    if values.element_size() == 1 or math.isfinite(values.sum(dtype=torch.float32)) or values.isfinite().all():
        return ""
    return "NaN" if values.isnan().any() else "an infinity"


def _is_handed_on(op: Any, inputs: list[Tensor]) -> bool:
    """Whether the infinity was there already, in a mask or on the host."""
    if torch_internals.is_mutable(op):  # its input is its result by now
        return _name(op) in ("copy", "add", "triu", "tril")
    return not inputs or any(x.is_floating_point() and _state(x) for x in inputs)


class Precision:
    """Repeats a forward pass in float32 on the CPU, operator by operator, and finds where the two part."""

    def __init__(self) -> None:
        self._exact = WeakIdKeyDictionary()  # what a tensor would be in float32, and its own error
        self._causes = WeakIdKeyDictionary()

    def before(self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """The float32 result, or None if there can be no difference."""
        is_short = any(map(_is_short, flattened((*args, *kwargs.values()))))
        if not (is_short or any(tensor in self._exact for tensor in inputs)) or _name(op).startswith(_UNWRITTEN):
            return None
        if torch.Tag.nondeterministic_seeded in op.tags or op.namespace not in ("aten", "hpu"):
            return None
        args, kwargs = torch_internals.tree_map(self._widened, (args, kwargs))
        with suppress(RuntimeError, IndexError, ValueError):
            return _IN_FLOAT32.get(op.name(), op)(*args, **kwargs)
        return None

    def _widened(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value in self._exact:
                return self._exact[value][0]
            return value.detach().to("cpu", torch.float32 if value.is_floating_point() else None, copy=True)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return torch.float32 if _is_short(value) else value

    def after(
        self, op: Any, exact: Any, inputs: list[Tensor], results: list[Any], describe: Callable[[], Cause]
    ) -> None:
        earlier = next((self._causes[tensor] for tensor in inputs if tensor in self._causes), None)
        before = max((self._exact[tensor][1] for tensor in inputs if tensor in self._exact), default=0.0)
        for result, wide in zip(results, [*flattened([exact]), *[None] * len(results)], strict=False):
            if not (isinstance(result, Tensor) and on_card([result]) and result.is_floating_point()):
                continue
            self._exact.pop(result, None)
            error = 0.0
            if isinstance(wide, Tensor) and wide.shape == result.shape:
                error = before if op.is_view else _error(result, wide)
                self._exact[result] = wide, error
            if earlier:
                self._causes[result] = earlier
            elif error > max(_LARGE_ERROR, _JUMP * before):
                origin, description = describe()
                message = f"{description} is off by {min(error, 9.99):.0%} from what float32 gives, and feeds the loss."
                self._causes[result] = Cause(origin, message)

    def of_loss(self, loss: Tensor) -> Cause | None:
        return self._causes.get(loss)


def _is_short(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < 4


def _error(actual: Tensor, exact: Tensor) -> float:
    """As a share of the result. Masks, which are infinite or nearly so, do not count."""
    counts = exact.abs() < 1e8
    difference = torch.where(counts, actual.detach().cpu().float() - exact, 0).nan_to_num(0, 1e8, -1e8).norm()
    size = torch.where(counts, exact, 0).norm()
    return float(difference / size) if exact.numel() >= _FEWEST_NUMBERS and size > 1e-12 else 0.0


def _product(a: Tensor, trans_a: bool, b: Tensor, trans_b: bool, _: Any, __: Any, *scales_and_bias: Tensor) -> Tensor:
    a_scale, b_scale, bias = scales_and_bias
    return (a.mT if trans_a else a) @ (b.mT if trans_b else b) * a_scale * b_scale + bias


_IN_FLOAT32: dict[str, Callable[..., Any]] = {
    "hpu::cast_to_fp8_v2": lambda x, scale=None, *_: x if scale is None else x * scale,
    "hpu::cast_to_fp8_hybrid": lambda x, first, second, *_: (x * first, x * second),
    "hpu::fp8_gemm_v2": _product,
    "hpu::rms_norm": lambda x, gamma, epsilon: torch.rms_norm(x, gamma.shape, gamma, epsilon),
}
