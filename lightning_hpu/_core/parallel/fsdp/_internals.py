"""Named functions over the private names that FSDP's part of the plugin needs."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities import seed
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.tensor import _random
from torch.utils._pytree import tree_leaves

from lightning_hpu._core import patching, torch_internals
from lightning_hpu._core import random_state as card_random_state

TO_NUMBER = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)


def groups(root: nn.Module) -> Iterator[Any]:
    """List the groups of parameters that are gathered together."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            yield from own_groups(module)


def own_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    found = state._fsdp_param_groups if torch.__version__ >= "2.13" else [state._fsdp_param_group]
    return list(filter(None, found))


def choose_gradient_types(group: Any) -> None:
    """Choose the types in which gradients are averaged. FSDP does so once, if the group has trained parameters."""
    group._init_mp_dtypes()


def wait_for_prefetch_on_own_stream(root: nn.Module) -> None:
    """Have the bridge's own stream wait for a prefetch that a backward pass has left unused.

    FSDP would hand its event to `torch.accelerator`'s stream. That reads any object as a `torch.Event`, which older
    bridges' events are not.
    """
    for group in groups(root):
        group.finalize_backward = partial(_finalize_backward, group)


def _finalize_backward(group: Any) -> None:
    prefetch = group._all_gather_result
    if prefetch is not None and prefetch.all_gather_event is not None:
        group.device_handle.current_stream().wait_event(prefetch.all_gather_event)
        group._all_gather_result = prefetch._replace(all_gather_event=None)
    type(group).finalize_backward(group)


def before_backward_of_each_unit(root: nn.Module, action: Callable[[], None]) -> None:
    def pre_backward(stock: Callable[..., None], *args: Any) -> None:
        action()
        stock(*args)

    for group in groups(root):
        patching.replace(group, "pre_backward", pre_backward)


def before_backward_hooks(units: list[Any], action: Callable[[], None]) -> None:
    """Call `action` whenever a backward pass reaches a unit, before FSDP takes any note of it."""

    def pre_backward(stock: Callable[..., Any], gradient: Any) -> Any:
        action()
        return stock(gradient)

    for unit in units:
        patching.replace(unit._get_fsdp_state(), "_pre_backward", pre_backward)


def follow_changed_views(units: list[Any]) -> None:
    """Have FSDP notice the backward pass of an output that is a view and is changed in place, as by `logits /= 2`.

    Such a change drops the view's hooks, and FSDP would then leave the unit's gradients out. Its base keeps them.
    """
    for unit in units:
        state = unit._get_fsdp_state()
        patching.replace(state, "_register_pre_backward_hook", partial(_hook_outputs, state))


def _hook_outputs(state: Any, stock: Callable[[Any], Any], output: Any) -> Any:
    leaves = tree_leaves(output) if torch.is_grad_enabled() else []
    views = list(filter(_is_changeable_view, leaves))
    if not views:
        return stock(output)
    stock([leaf for leaf in leaves if not _is_changeable_view(leaf)])
    for view in views:
        _hook_view_or_base(view, state._pre_backward)
    return output


def _is_changeable_view(leaf: Any) -> bool:
    return torch.is_tensor(leaf) and leaf.requires_grad and leaf._base is not None and not leaf._base.is_leaf


def _hook_view_or_base(view: Any, hook: Callable[[Any], Any]) -> None:
    """Call the hook from the base only if the view has not, since the base may lie before the unit."""
    called_in = -1

    def once_in_each_pass(gradient: Any) -> None:
        nonlocal called_in
        if called_in != torch_internals.current_backward_pass():
            called_in = torch_internals.current_backward_pass()
            hook(gradient)

    view.register_hook(once_in_each_pass)
    view._base.register_hook(once_in_each_pass)


def awaits_end_of_backward(root: Any) -> bool:
    return bool(root._get_fsdp_state()._state_ctx.post_backward_final_callback_queued)


def is_idle(unit: Any) -> bool:
    return unit._get_fsdp_state()._training_state is TrainingState.IDLE


def abandon_pass(root: Any) -> None:
    """Wait for what is under way and mark all units as idle, with no new collective. Gradients stay where they are."""
    state = root._get_fsdp_state()
    for group in groups(root):
        group._training_state = TrainingState.POST_BACKWARD  # or the callback would average its gradients
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None


def reset_attention(module: Any) -> None:
    """Initialise PyTorch's `MultiheadAttention` or `Transformer`, which have no public `reset_parameters`."""
    module._reset_parameters()


def initialise_as_transformers(model: Any, part: nn.Module) -> None:
    model._init_weights(part)


def random_state() -> dict[str, Any]:
    """Return the state of Python's, NumPy's, PyTorch's and the card's generators."""
    return card_random_state.collect(seed._collect_rng_states, include_cuda=False)


def set_random_state(state: dict[str, Any]) -> None:
    card_random_state.restore(seed._set_rng_states, state)


def track_random_operators_with(tracker: Any) -> None:
    """Replace the object that seeds each random operator on a `DTensor`."""
    vars(_random).pop("_rng_tracker")  # so that a rename raises
    _random._rng_tracker = tracker


def index_parts() -> list[Any]:
    """List what the index of a sharded folder is unpickled with, apart from the records of `dcp.metadata`."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return [_StorageInfo, torch.serialization._get_layout]


def unflatten(items: dict[str, Any], places: dict[str, Any]) -> dict[str, Any]:
    """Nest the items of a sharded folder as Lightning's tools do."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict(items, places)


def module_versions(state: Any) -> Any:
    """Return the versions that a module has noted on its state dict, if it is one that has not been rebuilt."""
    return vars(state).get("_metadata") if isinstance(state, OrderedDict) else None


def with_module_versions(state: dict[str, Any], versions: Any) -> dict[str, Any]:
    noted: Any = OrderedDict(state)
    noted._metadata = versions
    return noted
