"""The `hccl` backend: gloo underneath, with HCCL's refusals, number formats and barriers."""

import atexit
import os
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeProcessGroup, _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_hpu.emulator import shapes
from lightning_hpu.emulator.capture import Capture
from lightning_hpu.emulator.runtime import core

_LAZY_COLLECTIVES = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
_JOIN_GRAPHS = os.environ.get(_LAZY_COLLECTIVES, "").lower() in ("true", "1")  # read once, as the bridge loads

counters = {"collectives": 0, "collective_bytes": 0}

_REDUCTIONS = (
    "allreduce_",
    "allreduce_coalesced_",
    "reduce_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
)
_TRANSFERS = (
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "gather_",
    "scatter_",
    "alltoall_",
    "alltoall_base_",
    "barrier",
)
# These see memory, not shapes; gloo would split them along the first dimension.
_FLAT = ("_allgather_base_", "_reduce_scatter_base_")
_POINT_TO_POINT = ("send", "recv_")
_WITHOUT_SCHEMA = ("startCoalescing", "endCoalescing")  # the bridge gives them a kernel, and torch defines neither
_POLL = timedelta(seconds=0.25)
_REDUCE_OPS = {op.value for op in (dist.ReduceOp.SUM, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT)}

_kernels = torch.library.Library("c10d", "IMPL")
_host_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()
_made: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()  # this rank's collectives in each group


def register() -> None:
    dist.Backend.register_backend("hccl", _create_backend, devices=["hpu"])
    for name in (*_REDUCTIONS, *_TRANSFERS, *_POINT_TO_POINT):
        _kernels.impl(name, _kernel(name), "HPU")
    for name in _WITHOUT_SCHEMA:
        _kernels.m.impl(name, "HPU", lambda *_: None, False)  # type: ignore[union-attr]


def _create_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    core.acquire()
    _destroy_groups_at_exit()
    if shapes.is_active:  # it connects to no one, yet has the job's size, which torch 2.16 takes from the backend
        fake: Any = FakeProcessGroup
        return getattr(fake, "_create_internal", fake)(rank, size)  # torch 2.9 has only the constructor
    return dist.ProcessGroupGloo(store, rank, size, timeout)


@cache
def _destroy_groups_at_exit() -> None:
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def host_barrier(group: dist.ProcessGroup) -> None:
    """Wait for all ranks without a time limit, and without noticing that one is gone."""
    store, size = group.get_group_store(), group.size()

    def meet(key: str, wait: bool) -> None:
        everyone = -(-store.add(key, 1) // size) * size
        while wait and store.add(key, 0) < everyone:
            time.sleep(0.001)

    store.set("hccl/made", str(_made.get(group, 0)))
    meet("hccl/arrived", wait=True)
    meet("hccl/passed", wait=group.rank() == 0)  # the store lives in rank 0, so that one leaves last


def _completes(work: dist.Work, group: dist.ProcessGroup) -> bool:
    """Wait for a collective, unless a rank has gone to a barrier in its place, as one does that exits."""
    store = group.get_group_store()
    while True:
        try:
            work.wait(_POLL)
            return True
        except RuntimeError as error:
            if "Operation timed out" not in str(error):
                raise
        if store.add("hccl/arrived", 0) % group.size() and int(store.get("hccl/made")) < _made[group]:
            return False


def _exchange(outputs: list[Tensor], inputs: list[Tensor], group: dist.ProcessGroup) -> None:
    sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]
    received = outputs[0].new_empty(sum(sizes[0]))
    group.alltoall_base(received, torch.cat([tensor.flatten() for tensor in inputs]), *sizes).wait()
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part.view_as(output))


def _kernel(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in op._schema.arguments]

    @torch._disable_dynamo  # a card's kernel is not Python, so nothing traces into it
    def collective(*args: Any) -> Any:
        if core.capturing():
            if not _JOIN_GRAPHS:
                raise RuntimeError(f"Collectives cannot be captured in an HPU graph without {_LAZY_COLLECTIVES}=true.")
            return Capture.record(lambda: collective(*args))
        arguments = dict(zip(names, args, strict=False))
        if name in _REDUCTIONS and core.reduction(arguments["reduce_op"]) not in _REDUCE_OPS:
            raise RuntimeError("Unsupported ReduceOp for HCCL process group: it has SUM, MIN, MAX and PRODUCT.")
        core.flush()
        if name in _FLAT:
            arguments |= tree_map_only(Tensor, lambda x: x.view(-1), {key: arguments[key] for key in names[:2]})
        # Every collective has the tensors that it writes, or sends, first.
        outputs = [core.on_host(tensor) for tensor in tree_leaves(arguments[names[0]])]
        counters["collectives"] += 1
        counters["collective_bytes"] += sum(tensor.nbytes for tensor in outputs)

        group = dist.ProcessGroup.unbox(arguments["process_group"])
        if shapes.is_active:
            parts = [tree_leaves(value) for value in args[: names.index("process_group")]]
            reduction = core.reduction(arguments["reduce_op"]) if name in _REDUCTIONS else None
            shapes.pretend(name, [list(map(core.on_host, part)) for part in parts], group.size(), reduction)
            return (args[0], _finished(args[0])) if len(op._schema.returns) > 1 else _finished(args[0])
        if name == "barrier":
            host_barrier(group)
            return _finished(args[0])

        to_wire = _reducible if name in _REDUCTIONS else core.on_host
        on_wire = tree_map_only(Tensor, to_wire, arguments)
        _made[group] = _made.get(group, 0) + (name not in _POINT_TO_POINT)
        on_wire["process_group"] = _host_group(group).boxed()
        if name == "alltoall_":  # the gloo of older torch has it only for single tensors
            _exchange(on_wire[names[0]], on_wire[names[1]], _host_group(group))
            return args[0], _finished(args[0])
        result = op(*on_wire.values())
        if name in _POINT_TO_POINT:
            return result
        work = result[-1] if isinstance(result, tuple) else result
        pairs = zip(outputs, tree_leaves(on_wire[names[0]]), strict=True)
        converted = [(output, received) for output, received in pairs if received.dtype != output.dtype]
        if name == "allreduce_" and arguments.get("async_op", True) and not converted:
            return args[0], core.under_way(work, _finished(args[0]), args[0])
        if _completes(dist.Work.unbox(work), group):
            for output, received in converted:
                output.copy_(received)
        else:  # a card only queues a collective, so the host goes on, and hangs where it needs the result
            core.under_way(work, _finished(args[0]), tree_leaves(args[0]))
        return (args[0], _finished(args[0])) if isinstance(result, tuple) else _finished(args[0])

    return collective


def _reducible(tensor: Tensor) -> Tensor:
    """HCCL reduces float32 and bfloat16; every other type passes through float32."""
    host: Tensor = core.on_host(tensor)
    return host if host.dtype == torch.bfloat16 else host.float()


def _host_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The group's gloo backend, offered to CPU tensors. The group itself refuses them, as hccl does."""
    if group not in _host_groups:
        host = _host_groups[group] = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
        gloo = dist.ProcessGroup.BackendType.GLOO
        host._register_backend(torch.device("cpu"), gloo, group._get_backend(torch.device("hpu")))
        host._set_default_backend(gloo)
    return _host_groups[group]


def _finished(value: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    return _create_work_from_future(future).boxed()
