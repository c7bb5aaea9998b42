"""Routes the calls of a model's modules through compiled code, in parts that are as large as they can be.

A region is traced as one graph or not at all. Tracing runs none of its Python, so if it fails the module can still run
as usual, with each side effect once and with its own errors. Its parts are then tried in its place.
"""

import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from lightning_hpu._core import compile_backend, kernels, torch_internals
from lightning_hpu._core.compilation import _internals, checked, choice
from lightning_hpu._core.modules import is_lightning_module

_TRACED_AT_ONCE, _MOST_TRACES = 8, 64
_CALLS_PER_TRACE = 16  # each further trace is earned by so many calls of compiled code
_TRACES_OF_A_STEP = 256  # whoever adds a step of their own has bounded its shapes
_NOT_TRACED = object()


class _Thread(threading.local):
    is_within_model = False
    # Set while a region runs with all its parts uncompiled: whether that began within a checkpoint.
    plain_in_checkpoint: bool | None = None
    warnings = 0


_thread = _Thread()


class CompiledRegions:
    """Compiles the model's parts in place: state-dict keys stay plain, and copies of the model are not compiled."""

    _last_settings = kernels.Settings()

    def __init__(self, model: nn.Module) -> None:
        compile_backend.set_bridge_defaults()
        if kernels.settings != CompiledRegions._last_settings:
            CompiledRegions._last_settings = kernels.settings
            torch.compiler.reset()  # Dynamo cannot know that its graphs hold other kernels
        self._undo = ExitStack()
        self._kinds: dict[Hashable, _Kind] = {}
        self.add_model(model)

    def add_model(self, model: nn.Module) -> None:
        """Compile the model's repeated blocks, and the largest parts around them."""
        for name, module, is_whole in choice.candidates(model):
            self._add(module, name, _TRACED_AT_ONCE if is_whole else 0)

    def add(self, region: nn.Module) -> None:
        """Compile this module as a whole."""
        self._add(region, "", _TRACES_OF_A_STEP)

    def remove(self) -> None:
        """Let all modules run as usual again."""
        self._undo.close()

    def _add(self, module: nn.Module, name: str, traces: int) -> None:
        if torch_internals.is_routed(module) or isinstance(module.forward, _Forward):
            return
        plain = call = partial(torch_internals.call_unrouted, module)
        if traces:
            key = choice.kind_of(module)
            if key not in self._kinds:
                self._kinds[key] = _Kind(key, traces)
            region = _Region(module, name or type(module).__name__, self._kinds[key])
            if is_lightning_module(module) and module.forward == MethodType(type(module).forward, module):
                vars(module)["forward"] = _Forward(_route, module, module.forward, region.forward)
                self._undo.callback(vars(module).pop, "forward", None)
                return
            call = partial(region.call)
        torch_internals.route_calls(module, partial(_route, module, plain, call))
        self._undo.callback(torch_internals.route_calls, module, None)


class _Forward(partial[Any]):
    """Stands for a LightningModule's `forward`, which its steps often call by name."""

    @property
    def __wrapped__(self) -> Any:
        return self.args[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.args[0], "forward")  # a copy of the module gets the method of its class


def _route(module: nn.Module, plain: Callable[..., Any], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # as a part of a larger graph
        return plain(*args, **kwargs)
    if getattr(module.forward, "__name__", "") == "wrapped_forward":  # how Lightning sends a step through a wrapper
        return plain(*args, **kwargs)
    return _enter(call, args, kwargs)


@torch_internals.hidden_from_dynamo
def _enter(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call. The model's outermost runs uncompiled if its input is marked as for a gradient penalty."""
    if _thread.is_within_model:
        return call(*args, **kwargs)
    is_marked = any(type(x) is Tensor and x.requires_grad and x.is_leaf for x in (*args, *kwargs.values()))
    _thread.is_within_model = True
    try:
        # The rerun of a checkpoint gets leaves where its first run did not.
        is_checkpointed = torch_internals.has_saved_tensor_hooks() or torch_internals.is_in_reentrant_checkpoint()
        if is_marked and torch.is_grad_enabled() and not is_checkpointed:
            _say_that_marked_inputs_run_plainly()
            with _parts_uncompiled():
                return call(*args, **kwargs)
        return call(*args, **kwargs)
    finally:
        _thread.is_within_model = False


@cache
def _say_that_marked_inputs_run_plainly() -> None:
    rank_zero_info("A call whose input is a leaf that requires a gradient, as for a gradient penalty, runs uncompiled.")


@cache
def _say_that_split_layers_run_plainly() -> None:
    rank_zero_warn("Layers that work on wrapped tensors, such as the split ones of tensor parallelism, run uncompiled.")


class _Kind:
    """What the regions that are built alike share: their traces, the limit on those, and one warning."""

    def __init__(self, key: Hashable, traces: int) -> None:
        self.run, self.trace = _functions(key)
        self.regions: list[_Region] = []
        self.shapes: set[Hashable] = set()  # of the arguments that were traced
        self.is_closed = self._is_named = False
        self._traces = traces

    def may_trace(self, asking: "_Region", shapes: Hashable) -> bool:
        """Whether compiled code has been used often enough to be worth one more trace."""
        first = max(self.regions, key=lambda region: region.traces)  # the others use what this one has traced
        if asking.traces < first.traces and shapes in self.shapes:
            return True
        earned = min(_TRACED_AT_ONCE + first.calls // _CALLS_PER_TRACE, _MOST_TRACES)
        return first.traces < max(self._traces, earned)

    def warn(self, name: str, message: str) -> None:
        _thread.warnings += 1
        if not self._is_named:
            self._is_named = True
            warnings.warn(f"`{name}` {message}", stacklevel=1)


class _Region:
    """Takes the calls of one module. Its hooks run as Python, around the compiled `forward`."""

    def __init__(self, module: nn.Module, name: str, kind: _Kind) -> None:
        self._module, self._kind, self._warn = module, kind, partial(kind.warn, name)
        self.traces = self.calls = 0
        self._had_hooks_within = False
        kind.regions.append(self)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the module, with its hooks."""
        module = self._module
        if not (_internals.has_hooks(module) or torch_internals.global_module_hooks()):
            return self.forward(*args, **kwargs)
        own = vars(module).get("forward")

        def put_back() -> None:
            if vars(module).get("forward") is forward:
                del vars(module)["forward"]
                vars(module).update({} if own is None else {"forward": own})

        def forward(*args: Any, **kwargs: Any) -> Any:
            put_back()
            return self.forward(*args, **kwargs)

        vars(module)["forward"] = forward
        try:
            return torch_internals.call_unrouted(module, *args, **kwargs)
        finally:
            put_back()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `forward`, compiled if it can be."""
        module, kind = self._module, self._kind
        call = module, isinstance(module.forward, _Forward), args, kwargs
        is_checkpointed = torch_internals.has_saved_tensor_hooks()
        if _internals.is_watched() or _thread.plain_in_checkpoint == is_checkpointed:
            return _plain(*call)
        if is_checkpointed and torch_internals.current_backward_pass() == -1:
            self._had_hooks_within = _has_hooks_within(module)
        if is_checkpointed and self._had_hooks_within:  # both runs of a checkpoint must take one path
            return _plain(*call)

        checked.thread.warn = self._warn
        if (result := kind.run(*call)) is not _NOT_TRACED:
            self.calls += 1
            return result
        if _has_hooks_within(module):  # a traced hook would see tensors that gradients do not pass through
            return _plain(*call)
        if _has_split_tensors(module, (args, kwargs)):  # a trace would leave fake tensors in PyTorch's caches for them
            _say_that_split_layers_run_plainly()
            return _plain(*call)
        caches = [x for x in (*args, *kwargs.values()) if hasattr(x, "is_compileable")]  # those of Transformers
        if any(map(_is_growing, caches)):
            return self._run_in_parts("gets a cache that grows with each token (a static one does not)", call)
        shapes = tuple(x.shape for x in torch_internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        if not kind.may_trace(self, shapes):
            kind.is_closed |= is_checkpointed
            if shapes in kind.shapes:
                return self._run_in_parts("keeps getting new Python values", call)
            self._warn("keeps getting new shapes, and runs uncompiled for them. Pad its inputs to a few shapes.")
            with _parts_uncompiled():
                return _plain(*call)
        if kind.is_closed:
            return _plain(*call)

        checked.thread.has_cache = bool(caches)
        try:
            with _internals.tracing_whole():
                result = kind.trace(*call)
        except Exception as error:
            if any(frame.f_code.co_name == _traced.__name__ for frame, _ in traceback.walk_tb(error.__traceback__)):
                raise  # it was running, and no longer being traced
            obstacle = f"cannot be traced as one graph ({compile_backend.summary(error)})"
        else:
            if result is _NOT_TRACED:  # compilation is turned off
                return _plain(*call)
            self.traces += 1
            kind.shapes.add(shapes)
            return result
        result = self._run_in_parts(obstacle, call)  # which raises if the fault is the caller's
        kind.is_closed = True
        return result

    def _run_in_parts(self, reason: str, call: tuple[Any, ...]) -> Any:
        """Run `forward` as Python, and name the module unless one of its parts turns out to be the cause."""
        before = _thread.warnings
        result = _plain(*call)
        if _thread.warnings == before:
            self._warn(f"{reason}, so it runs as Python. Its parts are compiled where they can be.")
        return result


def _plain(module: nn.Module, by_class: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(module).forward(module, *args, **kwargs) if by_class else module.forward(*args, **kwargs)


def _traced(module: nn.Module, by_class: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _plain(module, by_class, args, kwargs) if torch.compiler.is_dynamo_compiling() else _NOT_TRACED


@cache  # for the whole process, so that a second run traces nothing
def _functions(kind: Hashable) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return a function that runs what has been traced for this kind of region, and one that traces."""
    function = FunctionType(_traced.__code__.replace(), globals())  # Dynamo keeps its traces with the code
    return _internals.only_if_traced(function), torch.compile(function, backend=checked.backend, dynamic=False)


def _has_hooks_within(module: nn.Module) -> bool:
    return any(_internals.has_hooks(part) for part in module.modules() if part is not module)


def _has_split_tensors(module: nn.Module, inputs: Any) -> bool:
    """Whether a weight or an input is a `DTensor` or another wrapper, such as the awaited result of a collective."""
    values = (*module.parameters(), *module.buffers(), *torch_internals.tree_leaves(inputs))
    return any(isinstance(value, Tensor) and torch_internals.is_transformed(value) for value in values)


def _is_growing(cache: Any) -> bool:
    """Whether this is a dynamic cache in a step of decoding."""
    return not (cache.is_compileable or torch.is_grad_enabled()) and getattr(cache, "is_initialized", True)


@contextmanager
def _parts_uncompiled() -> Iterator[None]:
    """Keep the regions within from compiling, except in a checkpoint that begins within, whose rerun is outside."""
    before, _thread.plain_in_checkpoint = _thread.plain_in_checkpoint, torch_internals.has_saved_tensor_hooks()
    try:
        yield
    finally:
        _thread.plain_in_checkpoint = before
