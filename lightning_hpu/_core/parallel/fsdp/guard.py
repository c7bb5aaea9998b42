"""A `DTensor` drops an assignment to its `data`, and gives one shard's share of a norm or a sum as the number."""

from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from lightning_hpu._core.parallel import shards

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_TO_NUMBER = ("item", "__float__", "__int__", "__bool__")


class ShardGuard(TorchFunctionMode):
    """Within this context, the assignment copies the values in, and asking for the number is refused."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], DTensor):
            if func == _SET_DATA:
                return _assign(*args)
            if getattr(func, "__name__", "") in _TO_NUMBER:
                _require_whole(args[0])
        return func(*args, **(kwargs or {}))


def _assign(shard: DTensor, values: Tensor) -> None:
    if (shard.shape, shard.dtype) != (values.shape, values.dtype):
        raise MisconfigurationException(
            f"FSDP cannot give a sharded {shard.dtype} tensor of {list(shard.shape)} the data of a {values.dtype}"
            f" tensor of {list(values.shape)}. Change the model before it is sharded, or use"
            ' `strategy="hpu_fast_ddp"`.'
        )
    if isinstance(values, DTensor):
        shard.detach().copy_(values.detach())
    else:
        shards.assign(shard, values)


def _require_whole(number: DTensor) -> None:
    """Completing it here would wait for ever where only one rank asks, as for printing."""
    if number.device_mesh.size() > 1 and any(placement.is_partial() for placement in number.placements):
        raise MisconfigurationException(
            "Under FSDP, this number covers only this rank's shard of the weights. Call `full_tensor()` on it first,"
            ' on every rank, or use `strategy="hpu_fast_ddp"`.'
        )
