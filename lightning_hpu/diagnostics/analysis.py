"""Watches the steps of one stage, through PyTorch's modes and hooks alone: so on a card as on the emulator."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lightning_hpu._core import bridge, stalls, torch_internals
from lightning_hpu._core.graphs import replay_safety
from lightning_hpu._core.patching import replaced
from lightning_hpu.diagnostics import cpu_scalars, crashes, values
from lightning_hpu.diagnostics.cures import with_best_cure
from lightning_hpu.diagnostics.graph_breaks import GraphBreaks
from lightning_hpu.diagnostics.recompiles import Recompiles
from lightning_hpu.diagnostics.report import Finding
from lightning_hpu.diagnostics.source_lines import Locator, Origin, Place
from lightning_hpu.diagnostics.value_watcher import ValueWatcher

_HEAVY = {"aten::mm", "aten::addmm", "aten::bmm", "aten::convolution"}
_DESCRIPTIONS = {
    "__bool__": "A condition on a tensor",
    "__float__": "`float()`",
    "__int__": "`int()`",
    "__index__": "A tensor used as a Python index",
    "__format__": "Printing a tensor",
    "__repr__": "Printing a tensor",
    "__getitem__": "Indexing",
    "__setitem__": "Assigning by index",
}
_IMPLIED_BY = {"host_sync": ("dynamic_shape", "unsupported"), "cpu_fallback": ("dynamic_shape", "unsupported")}
_SELDOM = 0.25  # the share of steps, or of passes through the model, up to which the host may wait


@dataclass
class _Events:
    """What happened at one line."""

    message: str
    count: int = 0
    turns: set[int] = field(default_factory=set)
    is_download: bool = False
    cure: str = ""


class Analysis:
    """`source` is the line that makes the batches, as well as it is known."""

    def __init__(self, locator: Locator, source: Place, *, training: bool, graphable: bool, compiled: bool) -> None:
        self.steps = 0
        self._locator, self._source, self._training, self._graphable = locator, source, training, graphable
        self._recompiles = Recompiles(lazy=bridge.is_lazy(), training=training)
        self._breaks = GraphBreaks(locator, lambda origin, reason: self._record("graph_break", origin, reason))
        self._events: dict[tuple[str, Place], _Events] = {}
        self._compiled = compiled
        self._function = _RunningFunction(self._note_wait, self._before_function)
        self.values = ValueWatcher(self._observe, locator, self._describe, self._record)
        # A turn is an optimizer step in training, and otherwise a pass through the model: decoding has many a step.
        self._turns = 0

    @contextmanager
    def step(self, inputs: dict[str, Tensor], *, starts_turn: bool) -> Iterator[None]:
        self.steps += 1
        self._turns += starts_turn or not self._turns
        self._calls: Counter[int] = Counter()
        self._passes = 1
        self._recompiles.start_step(inputs)
        self.values.start_step(compares_precision=self._training and self.steps == 1)
        if largest := values.too_large(values.on_card(inputs.values())):
            self._record("overflow", Origin(self._source), f"The batch holds {largest:,}, which is past 32 bits.")
        wide = [name for name, tensor in inputs.items() if _is_wide(tensor)]
        self._has_float64 = bool(wide)
        if wide:
            self._record("float64", Origin(self._source), f"`{wide[0]}` is float64, which a card computes as float32.")
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._before_module))
            stack.enter_context(register_module_forward_hook(self._after_module, with_kwargs=True))
            stack.enter_context(replaced(bridge.hpu(), "synchronize", self._synchronize))
            stack.enter_context(self._function)
            stack.enter_context(self.values)
            yield
        self._recompiles.end_step()

    def _before_module(self, module: nn.Module, args: Any) -> None:
        if any(parameter is not None for parameter in torch_internals.own_parameters(module).values()):
            self._calls[id(module)] += 1
            if self._calls[id(module)] > self._passes:
                self._passes += 1
                self._turns += not self._training
                self._recompiles.start_pass(self._passes)
        if self._graphable:
            self._breaks.before(module)

    def _after_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._graphable:
            self._breaks.after(module, dict(enumerate(args, start=1)) | kwargs)

    def _before_function(self, name: str, args: Any, kwargs: Any) -> None:
        if name == "backward":
            self.values.note_loss(args[0], Origin(self._source))
        elif crash := crashes.find(name, args, kwargs, lazy=bridge.is_lazy(), compiled=self._compiled):
            self._record("unsupported", self._locator.caller(), crash[0], cure=crash[1])

    def _describe(self, func: Any) -> str:
        name = self._function.name or func.overloadpacket.__name__
        return _DESCRIPTIONS.get(name, f"`{name.strip('_')}`")

    def _synchronize(self, stock: Callable[[], None]) -> None:
        self._note_wait("`synchronize`")
        stock()

    def _observe(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        arguments, results = stalls.flattened((*args, *kwargs.values())), stalls.flattened([result])
        description = self._describe(func)
        if not any(map(_is_on_card, (*arguments, *results))):
            if replay_safety.draws_on_host(func, result):
                self._breaks.note_host_draw()
            elif torch_internals.base_name(func) in _HEAVY:
                self._record("cpu_tensor", self._locator.caller(), f"{description}{{}} computes on the CPU in a step.")
            return
        stall, origin = stalls.classify(func, args, kwargs, result), self._locator.caller()
        if stall == "host_read":
            if not self._function.checks_only_on_host:
                self._note_wait(description, is_download=isinstance(result, Tensor))
            return
        if stall == "dynamic_shape":
            self._recompiles.note_dynamic_shape()
            description = description.replace("ndexing", "ndexing with a boolean mask").replace(
                "by index", "by a boolean mask"
            )
            what = "has a shape that depends on values: the host waits, each size compiles, and no HPU graph holds it"
            self._record("dynamic_shape", origin, f"{description}{{}} {what}.")
        if origin and any(map(_is_wide, results)) and not (self._has_float64 and any(map(_is_wide, arguments))):
            self._has_float64 = True
            self._record("float64", origin, f"{description}{{}} gives float64, which a card computes as float32.")
        self._recompiles.note_operator(origin, description, func, arguments, results)

    def _note_wait(self, description: str, is_download: bool = False) -> None:
        message = f"{description}{{}} makes the host wait for the card, which then waits for the host."
        self._record("host_sync", self._locator.caller(), message, is_download)

    def _record(
        self, kind: str, origin: Origin | None, message: str, is_download: bool = False, cure: str = ""
    ) -> None:
        if origin:
            new = _Events(message.replace("{}", origin.through), is_download=is_download, cure=cure)
            events = self._events.setdefault((kind, origin.place), new)
            events.count += 1
            events.turns.add(self._turns)

    def findings(self) -> Iterator[Finding]:
        found = list(self._recompiles.findings(self.steps, self._source))
        for (kind, place), events in self._events.items():
            is_implied = any((worse, place) in self._events for worse in _IMPLIED_BY.get(kind, ()))
            if self._is_fault(kind, events) and not is_implied:
                found.append(Finding.at(place, kind, events.message, events.cure, events.count, self.steps))
        return map(with_best_cure, found)

    def _is_fault(self, kind: str, events: _Events) -> bool:
        turns = len(events.turns)
        if kind == "graph_break":
            return turns > 1  # the first call may fill a cache
        if kind not in ("host_sync", "cpu_tensor"):
            return True
        fetches_results = not self._training and turns <= self.steps and (events.is_download or kind == "cpu_tensor")
        return turns > _SELDOM * self._turns and not fetches_results

    def few_shapes(self) -> str | None:
        return self._recompiles.few_shapes()


class _RunningFunction(TorchFunctionMode):
    """Knows the name under which the user called the running operator."""

    def __init__(self, note_wait: Callable[[str], None], before: Callable[[str, Any, Any], None]) -> None:
        super().__init__()
        self.name = ""
        self.checks_only_on_host = False
        self._note_wait, self._before = note_wait, before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        # Printing turns dispatch modes off.
        if _is_on_card(args[0] if args else None) and (name == "__repr__" or (name == "__format__" and args[0].dim())):
            self._note_wait(_DESCRIPTIONS[name])
        if any(map(_is_on_card, args[:2])):
            self._before(name, args, kwargs)
        self.name = "" if name in ("backward", "grad", "__get__") else name
        # PyTorch reads the classes to check their range. The card has a kernel of its own for this.
        self.checks_only_on_host = name == "one_hot" and (args[1] if args[1:] else kwargs.get("num_classes", -1)) > 0
        try:
            return cpu_scalars.call_with_marked(func, args, kwargs)
        finally:
            self.name, self.checks_only_on_host = "", False


def _is_on_card(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == "hpu"


def _is_wide(value: Any) -> bool:
    return _is_on_card(value) and value.dtype in (torch.float64, torch.complex128)
