"""Runs the checks of `values.py` around each operator, and finds those that fall back to the CPU."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_hpu._core import bridge, stalls, torch_internals
from lightning_hpu.diagnostics import cpu_scalars, values
from lightning_hpu.diagnostics.source_lines import Locator, Origin
from lightning_hpu.diagnostics.values import Cause


class ValueWatcher(stalls.OperatorWatcher):
    """`record(kind, origin, message)` gets what it finds, and `describe(operator)` names the running one."""

    def __init__(
        self,
        observe: Callable[[Any, Any, Any, Any], None],
        locator: Locator,
        describe: Callable[[Any], str],
        record: Callable[[str, Origin | None, str], None],
    ) -> None:
        super().__init__(observe)
        self.operators: set[str] = set()
        self._locator, self._describe, self._record = locator, describe, record
        self._not_finite = values.NotFinite()
        self._precision: values.Precision | None = None
        self._origins: dict[int, Origin | None] = {}  # by autograd node
        self._has_lost_loss = False

    def start_step(self, *, compares_precision: bool) -> None:
        self._precision = values.Precision() if compares_precision else None
        self._origins.clear()
        self._fallbacks = bridge.cpu_fallbacks()

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = values.on_card((*args, *kwargs.values()))
        is_backward = (node := torch_internals.running_autograd_node()) is not None
        origin = self._locator.caller()
        if node is not None and (forward := self._origins.get(node)):
            origin = Origin(forward.place, " in this line's backward pass")
        elif not is_backward:
            self._origins.setdefault(torch_internals.newest_autograd_node(), origin)

        def describe() -> Cause:
            return Cause(origin, self._describe(func) + (origin.through if origin else ""))

        precision = None if is_backward else self._precision
        exact = precision.before(func, args, kwargs, inputs) if precision and inputs else None
        largest = values.overflow(func, args, kwargs)
        result = super().run(func, *cpu_scalars.kept_unmarked(args, kwargs))
        self._note_fallback(describe)
        written = torch_internals.written_arguments(func, args, kwargs) if result is None else [result]
        outputs = values.on_card(written)
        if (inputs or outputs) and func.namespace == "aten" and torch_internals.needs_own_kernel(func):
            self.operators.add(func.overloadpacket.__name__)
        if not (func.is_view or "empty" in func.name()) and (largest := largest or values.too_large(outputs)):
            self._record("overflow", origin, f"{describe().message} meets {largest:,}, which a card would wrap around.")
        self._not_finite.note(func, inputs, outputs, describe)
        if precision:
            precision.after(func, exact, inputs, stalls.flattened([result]), describe)
        return result

    def _note_fallback(self, describe: Callable[[], Cause]) -> None:
        earlier, self._fallbacks = self._fallbacks, bridge.cpu_fallbacks()
        if fallen := [name for name, count in self._fallbacks.items() if count != earlier.get(name)]:
            origin, description = describe()
            message = f"{description} needs {fallen[0]}, which the bridge computes on the CPU for want of a kernel."
            self._record("cpu_fallback", origin, message)

    def note_loss(self, loss: Tensor, fallback: Origin) -> None:
        """Once a loss is not finite, all later ones follow from that."""
        precision, self._precision = self._precision, None
        if self._has_lost_loss or not values.on_card([loss]):
            return
        with torch_internals.without_dispatch_modes():
            cause = self._not_finite.of_loss(loss)
        if cause:
            self._has_lost_loss = True
            self._record("not_finite", cause.origin or fallback, cause.message)
        elif precision and (cause := precision.of_loss(loss)):
            self._record("precision", cause.origin or fallback, cause.message)
