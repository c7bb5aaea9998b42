"""The private names of torch that the core uses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

Operator = torch._ops.OpOverload

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastHPU)  # type: ignore[attr-defined]
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

# The dispatcher


def operator(name: str) -> Operator:
    """The operator of a name such as `aten::max.dim`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    found: Operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    return found


def overloads(name: str) -> list[Operator]:
    """Those that the dispatcher knows, of a name such as `aten::max`, or of a namespace such as `c10d::`."""
    if name.endswith("::"):
        return [operator(known) for known in _operator_names() if known.startswith(name)]
    return [operator(known) for known in _operator_names() if known.partition(".")[0] == name]


@cache
def _operator_names() -> list[str]:
    return list(torch._C._dispatch_get_all_op_names())


def has_kernel(op: Operator, key: str) -> bool:
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key))


def is_mutable(op: Operator) -> bool:
    return bool(op._schema.is_mutable)


def out_arguments(op: Operator) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def without_autocast() -> AbstractContextManager[Any]:
    """For the inside of a kernel, where `torch.autocast` would take several times as long as the rest."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, without importing the compiler before the first call."""
    return torch._disable_dynamo(function)


# What kind of call this is


def is_traced(tensor: Tensor) -> bool:
    """Whether `torch.compile` is tracing, so that the tensor has no values."""
    return is_fake(tensor)


def is_transformed(tensor: Tensor) -> bool:
    """Whether this is a wrapper such as DTensor, or lies within `torch.func` or forward-mode differentiation."""
    in_transform = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return in_transform or is_traceable_wrapper_subclass(tensor)


def has_saved_tensor_hooks() -> bool:
    """Whether activations are being dropped or moved, to be made again in the backward pass."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_autograd_function() -> bool:
    """A custom autograd function, as in reentrant checkpointing, turns forward gradients off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_in_reentrant_checkpoint() -> bool:
    """In its first run, or in the second, which lies within the backward pass."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    return is_in_autograd_function() or (is_in_backward and not has_saved_tensor_hooks())


def attention_backends() -> list[SDPBackend]:
    """Those that `sdpa_kernel` allows at present."""
    return list(torch.nn.attention._cur_sdpa_kernel_backends())


# Compilation


def compile_backend(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def compile_backward_without_autocast() -> AbstractContextManager[Any]:
    """By default the backward pass is traced under the forward pass's autocast."""
    import torch._functorch.config

    patch: AbstractContextManager[Any] = torch._functorch.config.patch(backward_pass_autocast="off")
    return patch


# Parameters


def tensor_hooks(tensor: Tensor) -> dict[str, Any]:
    """The tensor's gradient hooks, by the attribute that holds them."""
    return {name: hooks for name in _TENSOR_HOOKS if (hooks := getattr(tensor, name))}


def empty_parameter_slot(module: nn.Module, name: str) -> None:
    """As setting it to None, without the module's own reaction to that."""
    module._parameters[name] = None


# FSDP


def wait_for_prefetch_on_own_stream(root: nn.Module) -> None:
    """After a backward pass, FSDP hands the event of an unused prefetch to `torch.accelerator`'s stream.

    That reads any object as a `torch.Event`, which older bridges' events are not. So their own stream waits first.
    """
    for group in _fsdp_groups(root):
        group.finalize_backward = partial(_finalize_backward, group)


def _fsdp_groups(root: nn.Module) -> Iterator[Any]:
    for module in root.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            yield from filter(None, groups)


def _finalize_backward(group: Any) -> None:
    prefetch = group._all_gather_result
    if prefetch is not None and prefetch.all_gather_event is not None:
        group.device_handle.current_stream().wait_event(prefetch.all_gather_event)
        group._all_gather_result = prefetch._replace(all_gather_event=None)
    type(group).finalize_backward(group)
