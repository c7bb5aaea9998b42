"""The private names of torch with which we stand in front of the dispatcher's collectives."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lightning_hpu._core.torch_internals import Operator

_BACKEND_SELECT = torch._C.DispatchKey.BackendSelect


def argument_names(op: Operator) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def past_backend_select(op: Operator, keys: Any) -> Callable[..., Any]:
    """Give the device's own kernel. Unlike one from `torch.library.get_kernel`, it runs without the GIL."""
    return lambda *args: op.redispatch(keys.remove(_BACKEND_SELECT), *args)


def ranks_of(boxed_group: torch.ScriptObject) -> tuple[int, ...] | None:
    """List the global ranks of an operator's process group, if `torch.distributed` has made that."""
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(dist.ProcessGroup.unbox(boxed_group))
    return None if ranks is None else tuple(ranks)
