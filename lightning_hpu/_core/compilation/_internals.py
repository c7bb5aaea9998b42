"""The private names of Dynamo and autograd that regions need."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import fx, nn

from lightning_hpu._core import torch_internals

_VARIANTS_PER_FUNCTION = 1 << 16  # regions have a limit of their own


def only_if_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs the code which Dynamo has for its arguments, and never traces."""
    wrapped: Callable[..., Any] = torch._dynamo.run(function)
    return wrapped


@contextmanager
def tracing_whole() -> Iterator[None]:
    """Have Dynamo raise unless it gets one graph, and guard on all that may change. By default it skips hooks."""
    # A side effect in a checkpoint then happens once, and not again in the rerun. Older versions stop at it.
    once = "skip_fwd_side_effects_in_bwd_under_checkpoint"
    optional: dict[str, Any] = {once: True} if hasattr(torch._dynamo.config, once) else {}
    settings = torch._dynamo.config.patch(
        **optional,
        recompile_limit=_VARIANTS_PER_FUNCTION,
        accumulated_recompile_limit=_VARIANTS_PER_FUNCTION,
        skip_nnmodule_hook_guards=False,
        skip_fsdp_guards=False,
        optimize_ddp=False,  # it would hand pieces with fake inputs to the backend
        rewrite_assert_with_torch_assert=False,  # which would raise another kind of error
        suppress_errors=False,
    )
    with settings, torch._dynamo.error_on_graph_break(True):
        yield


def mutable_objects_of_trace() -> list[Any]:
    """List the lists, modules and other objects that the code has used whose graph a backend is now getting."""
    return list(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.side_effects.keepalive)


def backward_without_autocast() -> AbstractContextManager[Any]:
    """By default the backward pass is traced under the forward pass's autocast."""
    import torch._functorch.config

    patch: AbstractContextManager[Any] = torch._functorch.config.patch(backward_pass_autocast="off")
    return patch


def is_watched() -> bool:
    """Whether something needs to see each module or operator: a global hook, a mode, a tracer or `torch.func`."""
    return bool(
        torch_internals.global_module_hooks()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether this module itself has any."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def is_compiled_backward(node: Any) -> bool:
    """Whether this node of autograd runs a compiled graph."""
    return type(node).__name__ == "CompiledFunctionBackward"


def running_node() -> Any:
    """Return the node of autograd whose hook is being called."""
    return torch._C._current_autograd_node()


def is_autograd_function(node: fx.Node) -> bool:
    """Whether this calls a custom autograd function. Its traced backward pass has a wrong derivative."""
    return node.target is torch._functorch.autograd_function.autograd_function_apply
