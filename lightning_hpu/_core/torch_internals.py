"""The private names of torch that we use."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.attention
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.attention import SDPBackend
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_traceable_wrapper_subclass

BatchNorm = _BatchNorm
DispatchMode = TorchDispatchMode
Operator = torch._ops.OpOverload

flatten_dense_tensors: Callable[[list[Tensor]], Tensor] = torch._C._nn.flatten_dense_tensors
foreach_add_: Callable[..., None] = torch._foreach_add_
foreach_clamp_max_ = torch._foreach_clamp_max_
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_

tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten

MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_ATTRIBUTES = {*vars(nn.Module()), "_compiled_call_impl"}

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastHPU)  # type: ignore[attr-defined]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PYTHON = torch._C.DispatchKey.Python
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

# The dispatcher


def operator(name: str) -> Operator:
    """The operator of a name such as `aten::max.dim`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    found: Operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    return found


def overloads(name: str) -> list[Operator]:
    """List the operators of a name such as `aten::max`, or of a namespace such as `c10d::`.

    A name with a kernel and no schema is no operator. The bridge registers two, such as `c10d::startCoalescing`.
    """
    prefix = name if name.endswith("::") else f"{name}."
    return [operator(known) for known in _operator_names() if f"{known}.".startswith(prefix) and _has_schema(known)]


@cache
def _operator_names() -> list[str]:
    return list(torch._C._dispatch_get_all_op_names())


def _has_schema(name: str) -> bool:
    base, _, overload = name.partition(".")
    try:
        torch._C._dispatch_find_schema_or_throw(base, overload)
    except RuntimeError:
        return False
    return True


def has_kernel(op: Operator, key: str) -> bool:
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key))


def needs_own_kernel(op: Operator) -> bool:
    """Whether each device must bring a kernel for it. Torch builds the others, such as `zeros`, for all devices."""
    has_own_kernel, name = torch._C._dispatch_has_kernel_for_dispatch_key, op.name()
    for_all = (_COMPOSITE, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has_own_kernel(name, "CPU") and not any(has_own_kernel(name, key) for key in for_all)


def card_operators(prefix: str) -> list[Operator]:
    """Those with a kernel of the card's own, and with a name that starts so, apart from the `out` overloads."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("HPU")
    return [
        operator(name) for name in names if name.startswith(prefix) and not name.endswith("out") and _has_schema(name)
    ]


def base_name(op: Operator) -> str:
    """Without the overload, as in `aten::max`."""
    return str(op._schema.name)


@cache
def is_composite(op: Operator) -> bool:
    """Whether torch computes it from other operators on a card."""
    has_own_kernel, name = torch._C._dispatch_has_kernel_for_dispatch_key, op.name()
    return op.namespace == "aten" and has_own_kernel(name, _COMPOSITE) and not has_own_kernel(name, "HPU")


def decompose(op: Operator, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_mutable(op: Operator) -> bool:
    return bool(op._schema.is_mutable)


def out_arguments(op: Operator) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def read_tensor_places(op: Operator) -> list[int]:
    """The positions of the arguments that are single tensors, and that the operator only reads."""
    arguments = enumerate(op._schema.arguments)
    return [i for i, one in arguments if str(one.type) in ("Tensor", "Optional[Tensor]") and one.alias_info is None]


def reaches_python(keys: Any) -> bool:
    """Whether a call with these dispatch keys comes to a dispatch mode or a tensor subclass, as when it is traced."""
    return bool(keys.has(_PYTHON))


def without_autocast() -> AbstractContextManager[Any]:
    """For the inside of a kernel, where `torch.autocast` would take several times as long as the rest."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def without_subclass_functions() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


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


def backward_retains_graph() -> bool:
    """Whether the running backward pass was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def attention_backends() -> list[SDPBackend]:
    """Those that `sdpa_kernel` allows at present."""
    return list(torch.nn.attention._cur_sdpa_kernel_backends())


# Compilation


def compile_backend(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


# Modules, tensors and optimizers


class _Route(partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a LightningModule or an RNN copies all its attributes, unlike other modules


def route_calls(module: nn.Module, function: Callable[..., Any] | None) -> None:
    """Have `function` take the module's calls. This is the slot of `Module.compile`, which is not saved or copied."""
    module._compiled_call_impl = None if function is None else _Route(function)


def is_routed(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def call_unrouted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Several times quicker than `named_parameters(recurse=False)`. A value may be None."""
    return module._parameters


def with_parameters(module: nn.Module, parameters: dict[str, Any]) -> nn.Module:
    """A shallow copy of the module that has these parameters, and buffers of its own on the CPU."""
    stand_in = object.__new__(type(module))
    buffers = {name: buffer.to("cpu", copy=True) for name, buffer in module.named_buffers(recurse=False)}
    parameters = {**module._parameters, **parameters}  # ZeRO 3 has a dict of its own there, on which `|` fails
    vars(stand_in).update(vars(module), _parameters=parameters, _buffers=module._buffers | buffers)
    return stand_in


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def module_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [hook for kind in MODULE_HOOKS for hook in getattr(module, kind).values()]


def global_module_hooks() -> list[Callable[..., Any]]:
    """List the hooks that run for every module."""
    return [hook for kind in MODULE_HOOKS for hook in getattr(nn.modules.module, f"_global{kind}").values()]


def has_load_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return any(getattr(wrapped, "hook", None) is hook for wrapped in module._load_state_dict_pre_hooks.values())


def backward_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def version(tensor: Tensor) -> int:
    """A number that rises whenever the tensor is changed in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    """Whether autograd knows it as a view of another tensor, which a gradient that autograd has made never is."""
    return tensor._is_view()


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Unlike `data_ptr`, this launches nothing in lazy mode."""
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def note_step_for_schedulers(optimizer: Any) -> None:
    optimizer._opt_called = True


def tensor_hooks(tensor: Tensor) -> dict[str, Any]:
    """The tensor's gradient hooks, by the attribute that holds them."""
    return {name: hooks for name in _TENSOR_HOOKS if (hooks := getattr(tensor, name))}


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Those of `register_hook`."""
    if source._backward_hooks and target._backward_hooks is not source._backward_hooks:
        target._backward_hooks = source._backward_hooks


def empty_parameter_slot(module: nn.Module, name: str) -> None:
    """As setting it to None, without the module's own reaction to that."""
    module._parameters[name] = None


# Several ranks


def broadcast_from_rank_zero(tensors: list[Tensor], bucket_bytes: int, group: Any = None) -> None:
    dist._broadcast_coalesced(group or dist.group.WORLD, tensors, bucket_bytes, 0)  # type: ignore[arg-type]


def retire_ddp(wrapper: Any) -> None:
    """Stop a DDP wrapper from averaging gradients."""
    wrapper._remove_autograd_hooks()


def require_finished_reduction(wrapper: Any) -> None:
    """Raise a RuntimeError if DDP still waits for gradients of the last backward pass."""
    wrapper._check_reducer_finalized()


def current_backward_pass() -> int:
    """Return a number that is another for each backward pass."""
    return torch._C._current_graph_task_id()


def after_this_backward_pass(action: Callable[[], None]) -> None:
    """Have autograd call `action` when the running backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def names_ignored_by_ddp(module: nn.Module) -> set[str]:
    # DDP's reducer spells a parameter of the root module with a leading dot.
    return {name.removeprefix(".") for name in getattr(module, "_ddp_params_and_buffers_to_ignore", ())}


def exclude_parameters_from_broadcast(module: Any) -> None:
    module._ddp_params_and_buffers_to_ignore = [name for name, _ in module.named_parameters()]


def recompute_in_backward(module: nn.Module) -> None:
    """Activation checkpointing without a wrapper, so that the keys of the state dict stay."""
    from torch.distributed._composable import checkpoint

    checkpoint(module)


# For diagnostics


def storage_key(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return int(tensor.untyped_storage()._cdata)


def newest_autograd_node() -> int:
    """The number of the node that was made last, as for the operator that is now running."""
    return int(torch.autograd._get_sequence_nr()) - 1


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def schema_of(op: Operator) -> Any:
    return op._schema


def written_arguments(op: Operator, args: Any, kwargs: Any) -> list[Any]:
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    written = [one.name for one in op._schema.arguments if one.alias_info is not None and one.alias_info.is_write]
    return [given[name] for name in written if name in given]
