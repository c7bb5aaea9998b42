"""Finds the input or the operator that makes a card compile again and again.

The bridge counts compilations but does not say what caused one. A graph is new when one of its operators has new
shapes or a new constant, so the first such operator of a step is the cause, and what follows it is the effect.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from torch import Tensor

from lightning_hpu.diagnostics.report import Finding
from lightning_hpu.diagnostics.source_lines import Origin, Place

Shape = tuple[int, ...]

# The bridge feeds these their scalars as tensors. Any other scalar is compiled into the graph.
_SCALARS_AS_TENSORS = {
    *("add", "sub", "rsub", "mul", "div", "addcmul", "addcdiv", "xlogy", "eq", "ne", "lt", "le", "gt", "ge"),
    *("fill", "full", "full_like", "new_full", "scalar_tensor"),
}
_AGAIN_AND_AGAIN = 3  # fewer new graphs than this are a warm-up, a last short batch, or a branch with few sides
_BUCKET_GRID, _MOST_BUCKETS = 8, 16
_PASSES_OF_WARMUP = 4  # a GAN passes through its discriminator three times in a step

_PAD = "Pad to one shape, or to a few multiples of 8: see `BucketCollator` and `StaticLoader` in `lightning_hpu.data`."
_AS_TENSOR = "Pass the number as a tensor on the card, or change it once an epoch."
_SAME_WORK = "Run the same operators in every step, and choose among their results with `torch.where`."


class Recompiles:
    """Watches the steps of one stage."""

    def __init__(self, *, lazy: bool, training: bool) -> None:
        self._lazy = lazy
        self._compares_order = lazy and training
        self._inputs: defaultdict[str, dict[Shape, None]] = defaultdict(dict)
        self._layouts: set[int] = set()
        self._shapes: set[tuple[Any, Shape]] = set()
        self._operators: set[int] = set()
        self._orders: set[int] = set()
        self._last_trace: dict[Hashable, list[tuple[int, Origin]]] = {}
        self._new_shapes: defaultdict[tuple[Origin, str], list[Shape]] = defaultdict(list)
        self._new_constants: defaultdict[tuple[Origin, str], list[str]] = defaultdict(list)
        self._new_orders: Counter[Origin] = Counter()

    def start_step(self, inputs: dict[str, Tensor]) -> None:
        for name, tensor in inputs.items():
            self._inputs[name][tuple(tensor.shape)] = None
        self._batch = tuple((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items())
        self._trace: list[tuple[int, Origin]] = []
        # Once something explains a step's new shapes, the operators after it are not to blame.
        self._is_explained = self._batch not in self._last_trace
        self._has_dynamic_shape = self._has_new_operator = False

    def start_pass(self, number: int) -> None:
        """Within a step, a loop such as decoding can compile in every pass through the model."""
        if number > _PASSES_OF_WARMUP:
            self._is_explained = self._has_dynamic_shape

    def note_dynamic_shape(self) -> None:
        self._is_explained = self._has_dynamic_shape = True

    def note_operator(
        self, origin: Origin | None, name: str, func: Any, arguments: list[Any], results: list[Any]
    ) -> None:
        tensors = [leaf for leaf in (*results, *arguments) if isinstance(leaf, Tensor)]
        layout = hash((func, *((tensor.shape, tensor.dtype) for tensor in tensors)))
        constants = self._constants(func, arguments)
        operator = hash((layout, constants))
        if origin and self._compares_order:
            self._trace.append((operator, origin))
        if operator in self._operators:
            return
        is_new_layout = layout not in self._layouts
        self._operators.add(operator)
        self._layouts.add(layout)
        self._has_new_operator = True
        shapes = [tuple(tensor.shape) for tensor in tensors]
        unseen = [shape for shape in shapes if (func, shape) not in self._shapes]
        self._shapes.update((func, shape) for shape in shapes)
        if self._is_explained or not origin:
            return
        if is_new_layout:
            self._is_explained = True
            self._new_shapes[origin, name].append(max(unseen or shapes, key=len))
        else:
            self._new_constants[origin, name].append(", ".join(f"{number:.6g}" for number in constants))

    def _constants(self, func: Any, arguments: list[Any]) -> tuple[float, ...]:
        name = func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
        # In eager mode a view launches nothing. In a lazy graph x[0] and x[1] are different nodes.
        if name in _SCALARS_AS_TENSORS or (func.is_view and not self._lazy) or func.namespace != "aten":
            return ()
        return tuple(leaf for leaf in arguments if isinstance(leaf, int | float) and leaf == leaf)

    def end_step(self) -> None:
        order = hash(tuple(operator for operator, _ in self._trace))
        if order not in self._orders and not (self._has_new_operator or self._is_explained):
            # The line to blame is the one that ran more often, or less often, than in the step before.
            now, before = (Counter(at for _, at in trace) for trace in (self._trace, self._last_trace[self._batch]))
            self._new_orders.update(list((now - before) + (before - now) or now)[:1])
        self._orders.add(order)
        self._last_trace[self._batch] = self._trace

    def findings(self, steps: int, data_source: Place) -> Iterator[Finding]:
        if ragged := [name for name, shapes in self._inputs.items() if _keeps_changing(shapes)]:
            shapes = self._inputs[ragged[0]]
            others = f" So did {', '.join(f'`{name}`' for name in ragged[1:4])}." if ragged[1:] else ""
            message = f"`{ragged[0]}` came in {len(shapes)} shapes, and each compiles: {_some(shapes)}{others}"
            yield Finding.at(data_source, "recompilation", message, _PAD, len(self._last_trace) - 1, steps)
        for (origin, name), seen in self._new_shapes.items():
            if _keeps_changing(seen):
                message = f"{name}{origin.through} keeps meeting new shapes, and each compiles: {_some(seen)}"
                yield Finding.at(origin.place, "recompilation", message, "", len(seen), steps)
        for (origin, name), values in self._new_constants.items():
            if len(values) >= _AGAIN_AND_AGAIN:
                shown = "; ".join(values[:3])
                message = f"{name}{origin.through} is compiled anew for each Python number that it gets: {shown}."
                yield Finding.at(origin.place, "recompilation", message, _AS_TENSOR, len(values), steps)
        for origin, count in self._new_orders.items():
            if count >= _AGAIN_AND_AGAIN:
                message = f"The operators that run here{origin.through} vary, and lazy mode compiles each sequence."
                yield Finding.at(origin.place, "recompilation", message, _SAME_WORK, count, steps)

    def few_shapes(self) -> str | None:
        """Says which input has a few shapes. That costs a few compilations, and is no fault."""
        for name, shapes in self._inputs.items():
            if len(shapes) > 1 and not _keeps_changing(shapes):
                return f"`{name}` came in {len(shapes)} shapes, and each compiles once: {_some(shapes)}"
        return None


def _keeps_changing(shapes: Collection[Shape]) -> bool:
    """Whether some dimension takes sizes that look like those of the data, not like buckets."""
    sizes = defaultdict(set)
    for shape in shapes:
        for dimension, size in enumerate(shape):
            sizes[len(shape), dimension].add(size)
    return any(
        len(seen) > _MOST_BUCKETS or sum(size % _BUCKET_GRID != 0 for size in seen) >= _AGAIN_AND_AGAIN
        for seen in sizes.values()
    )


def _some(shapes: Collection[Shape]) -> str:
    return ", ".join(str(list(shape)) for shape in list(shapes)[:3]) + (" and more." if len(shapes) > 3 else ".")
