"""Named functions over FSDP's private state."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_hpu._core import patching


def groups(root: nn.Module) -> Iterator[Any]:
    """The parameters that are gathered together."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            yield from own_groups(module)


def own_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    found = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, found))


def choose_gradient_types(group: Any) -> None:
    """FSDP does so once, and only for a group that has trained parameters by then."""
    group._init_mp_dtypes()


def wait_for_prefetch_on_own_stream(root: nn.Module) -> None:
    """After a backward pass, FSDP hands the event of an unused prefetch to `torch.accelerator`'s stream.

    That reads any object as a `torch.Event`, which older bridges' events are not. So their own stream waits first.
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
