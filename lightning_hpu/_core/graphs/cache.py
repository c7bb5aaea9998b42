"""Replays a model from HPU graphs, in parts that are as large as they can be.

Each new kind of input first runs as usual, as a trial; it is captured when it comes again. A module that fails its
trial runs as Python from then on, with a warning, and its parts are tried in its place.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from torch import Tensor, nn

from lightning_hpu._core import bridge, torch_internals
from lightning_hpu._core.graphs import library_code, replay_safety
from lightning_hpu._core.graphs.host_draws import HostGenerators
from lightning_hpu._core.graphs.replay import RecordedCall
from lightning_hpu._core.modules import may_log
from lightning_hpu._core.torch_internals import tree_flatten, tree_unflatten

# Past this many inputs that never came again, something such as a step number is among them.
_MOST_TRIALS = 256
# A module whose tensors move this often without a replay in between moves them in every step.
_MOST_MOVES = 3
# A replay cuts the lazy graph, which costs two launches. That pays from about the size of a Transformer's block.
_FEWEST_LAYERS = 6


class GraphCache:
    """Routes the calls of a model's modules through at most `limit` graphs, until `remove`.

    With `libraries_only`, it takes of a model only the large parts that run no code of the user's.
    """

    def __init__(
        self, model: nn.Module, *, training: bool, inference: bool, limit: int, libraries_only: bool = False
    ) -> None:
        self.size = 0
        self.paused = False  # while set, every module runs as usual
        self._limit = limit
        self._libraries_only = libraries_only
        self._handed_over: set[nn.Module] = set()
        self._enabled = {True: training, False: inference}  # by whether gradients are on
        self._names: dict[nn.Module, str] = {}
        self._calls: dict[nn.Module, dict[Hashable, list[RecordedCall]]] = {}
        self._addresses: dict[nn.Module, list[int]] = {}
        self._moves: Counter[nn.Module] = Counter()
        self._on_trial: list[nn.Module] = []  # the running modules, outermost first
        self._generators = HostGenerators()
        self._is_capturing = False
        self._has_warned_full = False
        self.add_model(model)

    def add_model(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if _is_candidate(module) and (not self._libraries_only or _is_large(module)) and self._may_take(module):
                self._route(module, name)

    def add(self, module: nn.Module, name: str = "") -> None:
        """Take a module that is handed over on purpose, whoever wrote it."""
        self._handed_over.add(module)
        self._route(module, name)

    def _may_take(self, module: nn.Module) -> bool:
        return not self._libraries_only or module in self._handed_over or library_code.is_all(module)

    def _route(self, module: nn.Module, name: str) -> None:
        self._names[module], self._calls[module] = name or type(module).__name__, {}
        torch_internals.route_calls(module, partial(self._call, module))

    def remove(self) -> None:
        for module in self._names:
            torch_internals.route_calls(module, None)
        self._calls.clear()
        self.size = 0

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(torch_internals.call_unrouted, module, *args, **kwargs)
        if torch.jit.is_tracing() or torch.compiler.is_compiling():  # as in an export, which must see each operator
            return run()
        if self._on_trial:
            return self._run_within_trial(module, run)
        wanted = module in self._calls and self._enabled[torch.is_grad_enabled()]
        if self.paused or self._is_capturing or not wanted or torch_internals.has_saved_tensor_hooks():
            return run()
        if not all(map(bridge.owns, torch_internals.global_module_hooks())):
            return run()
        self._forget_if_moved(module)
        if module not in self._calls:
            return run()
        leaves, layout = tree_flatten((args, kwargs))
        if not all(map(replay_safety.is_replayable, leaves)):
            odd = next(type(leaf).__name__ for leaf in leaves if not replay_safety.is_replayable(leaf))
            self._reject([module], f"takes a {odd} that is not on the card")
            return run()

        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        key = layout, *map(_describe, leaves), _modes(), replay_safety.python_state(module)
        recorded = self._calls[module].get(key)
        if idle := next((call for call in recorded or () if not call.is_busy), None):
            self._moves[module] = 0
            return idle(inputs)
        if self._is_full():
            return run()
        if recorded is None:
            if self._may_take(module):  # it may have been given a user's function since it was added
                return self._try(module, key, run, (args, kwargs))
            self._drop(module)
            return run()
        # The search for new generators is too slow for every trial, so the capture is watched as well.
        self._generators.add_new()
        with self._generators.watch(partial(self._reject, [module])):
            recorded.append(self._capture(module, leaves, layout, inputs))
        return recorded[-1](inputs)

    def _forget_if_moved(self, module: nn.Module) -> None:
        addresses = replay_safety.addresses(module)
        if self._addresses.setdefault(module, addresses) == addresses:
            return
        self._addresses[module] = addresses
        self.size -= sum(map(len, self._calls[module].values()))
        self._calls[module] = {}
        self._moves[module] += 1
        if self._moves[module] >= _MOST_MOVES:
            self._reject([module], "keeps getting new tensors (write `tensor.copy_(x)` for `tensor.data = x`)")

    def _try(self, module: nn.Module, key: Hashable, run: Any, given: Any) -> Any:
        with (
            self._generators.watch(partial(self._reject, [module])),
            replay_safety.watch_operators(lambda reason: self._reject(self._on_trial, reason)),
        ):
            result, obstacle = replay_safety.run_and_check(module, partial(self._run_within_trial, module, run), given)
        if module in self._calls:  # only now, since a trial that has raised shows nothing
            self._calls[module][key] = []
        if sum(not calls for calls in self._calls.get(module, {}).values()) > _MOST_TRIALS:
            obstacle = "gets a new shape or constant in every call"
        if obstacle:
            self._reject([module], obstacle)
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
            return torch_internals.call_unrouted(module, *args, **kwargs)

        self._is_capturing = True
        try:
            call = RecordedCall(run_on, inputs, reject=partial(self._reject, [module]))
        finally:
            self._is_capturing = False
        self.size += 1
        return call

    def _drop(self, module: nn.Module) -> None:
        self.size -= sum(map(len, self._calls.pop(module).values()))

    def _reject(self, modules: Sequence[nn.Module], reason: str) -> None:
        rejected = [module for module in modules if module in self._calls]
        for module in rejected:
            self._drop(module)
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
    has_parameters = next(module.parameters(), None) is not None
    return has_parameters and not torch_internals.is_routed(module) and not may_log(module)


def _is_large(module: nn.Module) -> bool:
    return sum(bool(torch_internals.own_parameters(part)) for part in module.modules()) >= _FEWEST_LAYERS


def _describe(leaf: Any) -> tuple[Any, ...]:
    return (leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else (type(leaf), leaf)


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled("hpu") and torch.get_autocast_dtype("hpu")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, torch.get_default_dtype()
