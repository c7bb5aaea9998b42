"""Replays the outermost modules that can be replayed.

Each new kind of input first runs as usual, as a trial; it is captured when it comes again. A module that fails its
trial runs as Python from then on, with a warning, and its parts are tried in its place.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchmetrics import Metric

from lightning_hpu._core import torch_internals
from lightning_hpu.graphs import fitness
from lightning_hpu.graphs.replay import RecordedCall

# Past this many inputs that never came again, something such as a step number is among them.
_MOST_TRIALS = 256
# A module whose tensors move this often without a replay in between moves them in every step.
_MOST_MOVES = 3


class GraphCache:
    """Routes the calls of a model's modules through at most `limit` graphs, until `remove`."""

    def __init__(self, model: nn.Module, *, training: bool, inference: bool, limit: int) -> None:
        self.size = 0
        self.paused = False  # while set, every module runs as usual
        self._limit = limit
        self._enabled = {True: training, False: inference}  # by whether gradients are on
        self._names: dict[nn.Module, str] = {}
        self._calls: dict[nn.Module, dict[Hashable, list[RecordedCall]]] = {}
        self._addresses: dict[nn.Module, list[int]] = {}
        self._moves: Counter[nn.Module] = Counter()
        self._on_trial: list[nn.Module] = []  # the running modules, outermost first
        self._is_capturing = False
        self._has_warned_full = False
        for name, module in model.named_modules():
            if _is_candidate(module):
                self.add(module, name)

    def add(self, module: nn.Module, name: str = "") -> None:
        self._names[module], self._calls[module] = name or type(module).__name__, {}
        # The slot of `Module.compile`: it is neither saved nor copied with the module.
        module._compiled_call_impl = partial(self._call, module)

    def remove(self) -> None:
        for module in self._names:
            module._compiled_call_impl = None
        self._calls.clear()
        self.size = 0

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(module._call_impl, *args, **kwargs)
        if self._on_trial:
            return self._run_within_trial(module, run)
        wanted = module in self._calls and self._enabled[torch.is_grad_enabled()]
        if self.paused or self._is_capturing or not wanted or torch_internals.has_saved_tensor_hooks():
            return run()
        self._forget_if_moved(module)
        if module not in self._calls:
            return run()
        leaves, layout = tree_flatten((args, kwargs))
        if not all(map(fitness.is_replayable, leaves)):
            odd = next(type(leaf).__name__ for leaf in leaves if not fitness.is_replayable(leaf))
            self._reject([module], f"takes a {odd} that is not on the card")
            return run()

        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        key = layout, *map(_describe, leaves), _modes(), fitness.python_state(module)
        recorded = self._calls[module].get(key)
        if idle := next((call for call in recorded or () if not call.is_busy), None):
            self._moves[module] = 0
            return idle(inputs)
        if self._is_full():
            return run()
        if recorded is None:
            return self._try(module, key, run, inputs)
        recorded.append(self._capture(module, leaves, layout, inputs))
        return recorded[-1](inputs)

    def _forget_if_moved(self, module: nn.Module) -> None:
        addresses = fitness.addresses(module)
        if self._addresses.setdefault(module, addresses) == addresses:
            return
        self._addresses[module] = addresses
        self.size -= sum(map(len, self._calls[module].values()))
        self._calls[module] = {}
        self._moves[module] += 1
        if self._moves[module] >= _MOST_MOVES:
            self._reject([module], "keeps getting new tensors (write `tensor.copy_(x)` for `tensor.data = x`)")

    def _try(self, module: nn.Module, key: Hashable, run: Any, inputs: Sequence[Tensor]) -> Any:
        self._calls[module][key] = []
        with fitness.watch_operators(lambda reason: self._reject(self._on_trial, reason)):
            result, objection = fitness.run_and_judge(module, partial(self._run_within_trial, module, run), inputs)
        if sum(not calls for calls in self._calls.get(module, {}).values()) > _MOST_TRIALS:
            objection = "gets a new shape or constant in every call"
        if objection:
            self._reject([module], objection)
        return result

    def _run_within_trial(self, module: nn.Module, run: Any) -> Any:
        if torch_internals.has_saved_tensor_hooks() or torch_internals.is_in_autograd_function():
            self._reject(self._on_trial, "uses gradient checkpointing")
        self._on_trial.append(module)
        try:
            return run()
        finally:
            self._on_trial.pop()

    def _capture(self, module: nn.Module, leaves: list[Any], layout: Any, inputs: Sequence[Tensor]) -> RecordedCall:
        def run_on(buffers: Sequence[Tensor]) -> Any:
            rest = iter(buffers)
            args, kwargs = tree_unflatten([next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout)
            return module._call_impl(*args, **kwargs)

        self._is_capturing = True
        try:
            call = RecordedCall(run_on, inputs, object_to=partial(self._reject, [module]))
        finally:
            self._is_capturing = False
        self.size += 1
        return call

    def _reject(self, modules: Sequence[nn.Module], reason: str) -> None:
        rejected = [module for module in modules if module in self._calls]
        for module in rejected:
            self.size -= sum(map(len, self._calls.pop(module).values()))
        # Repeated blocks fail alike; one warning speaks for them.
        if rejected and not any(part.isdecimal() and int(part) for part in self._names[rejected[-1]].split(".")):
            rank_zero_warn(
                f"`{self._names[rejected[-1]]}` {reason}, so it cannot be replayed from an HPU graph."
                " It runs as usual, and its parts are graphed where they can be."
            )

    def _is_full(self) -> bool:
        if self.size >= self._limit and not self._has_warned_full:
            self._has_warned_full = True
            rank_zero_warn(
                f"All {self._limit} HPU graphs are taken, so further shapes run without one."
                " Pad to fewer shapes, or raise `max_hpu_graphs`."
            )
        return self.size >= self._limit


def _is_candidate(module: nn.Module) -> bool:
    """Logging and metrics are Python, so they stay outside every graph."""
    keeps_books = any(isinstance(part, Metric | LightningModule) for part in module.modules())
    return not keeps_books and module._compiled_call_impl is None and next(module.parameters(), None) is not None


def _describe(leaf: Any) -> tuple[Any, ...]:
    return (leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else (type(leaf), leaf)


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled("hpu") and torch.get_autocast_dtype("hpu")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, torch.get_default_dtype()
