"""The private names of torch with which we list the dispatcher's operators and stand in front of its collectives."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from lightning_hpu._core.torch_internals import Operator, operator

_BACKEND_SELECT = torch._C.DispatchKey.BackendSelect


def overloads(name: str) -> list[Operator]:
    """List the operators of a name such as `aten::max`, or of a namespace such as `c10d::`.

    A name with a kernel and no schema is no operator. The bridge registers two, such as `c10d::startCoalescing`.
    """
    prefix = name if name.endswith("::") else f"{name}."
    return [operator(known) for known in _names() if f"{known}.".startswith(prefix) and _has_schema(known)]


@cache
def _names() -> list[str]:
    return list(torch._C._dispatch_get_all_op_names())


def _has_schema(name: str) -> bool:
    base, _, overload = name.partition(".")
    try:
        torch._C._dispatch_find_schema_or_throw(base, overload)
    except RuntimeError:
        return False
    return True


def argument_names(op: Operator) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def past_backend_select(op: Operator, keys: Any) -> Callable[..., Any]:
    """Give the device's own kernel. Unlike one from `torch.library.get_kernel`, it runs without the GIL."""
    return lambda *args: op.redispatch(keys.remove(_BACKEND_SELECT), *args)


def ranks_of(boxed_group: torch.ScriptObject) -> tuple[int, ...] | None:
    """List the global ranks of an operator's process group, if `torch.distributed` has made that."""
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(dist.ProcessGroup.unbox(boxed_group))
    return None if ranks is None else tuple(ranks)
