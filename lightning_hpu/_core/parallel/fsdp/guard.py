"""Sharded tensors that act as whole ones do, or refuse.

A plain `DTensor` drops an assignment to its `data`, and gives one shard's share of a norm or a sum as the number. The
guards are in the class of the model's own weights and gradients, and pass on to what is computed from those. So they
hold as long as the model lives, and no other tensor pays for them.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

from lightning_hpu._core import torch_internals
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.fsdp import _internals

aten = torch.ops.aten

_MEANS = (aten.mean.default, aten.mean.dim)


class Shard(DTensor):
    """A sharded weight, or a tensor that was computed from one."""

    __slots__ = ()

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        if (self.shape, self.dtype) != (values.shape, values.dtype):
            raise MisconfigurationException(
                f"A sharded {self.dtype} tensor of {list(self.shape)} cannot take the data of a {values.dtype}"
                f" tensor of {list(values.shape)}. Change the model before it is sharded, or use"
                ' `strategy="hpu_fast_ddp"`.'
            )
        if isinstance(values, DTensor):
            self.data.copy_(values.detach())
        else:
            shards.assign(self.data, values)

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """Gather the whole tensor on the card, also if it is offloaded to the host, which HCCL cannot reach."""
        return _whole(self) if grad_placements is None else super().full_tensor(grad_placements=grad_placements)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.dim() == 0 else super().__format__(spec)

    def tolist(self) -> Any:
        return self.item() if self.dim() == 0 else super().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _local_if_number(self).numpy(force=force) if self.dim() == 0 else super().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _internals.TO_NUMBER:
            _require_whole(args[0])
        if func is aten.equal.default and args[0].shape != args[1].shape:
            return False  # torch 2.9 would try to shard both alike, as `BaseFinetuning` compares all pairs of weights
        if func is aten.equal.default and _layout(args[0]) != _layout(args[1]):
            return torch.equal(*(_whole(x) if isinstance(x, DTensor) else x for x in args))
        if args and type(args[0]) in (Tensor, nn.Parameter) and torch_internals.is_mutable(func):
            args = tuple(map(_local_if_number, args))  # as when clipping scales a gradient that is not sharded
        # PyTorch has a quick way for the exact class `DTensor` only, and its way for subclasses takes thrice as long.
        kwargs = kwargs or {}
        classes = [(shard, type(shard)) for shard in _shards_among((*args, *kwargs.values()))]
        for shard, _ in classes:
            shard.__class__ = DTensor
        try:
            result = _mean(*args, **kwargs) if func in _MEANS else func(*args, **kwargs)
        except RuntimeError as error:
            if (explanation := explain(error)) is None:
                raise
            raise MisconfigurationException(explanation) from error
        finally:
            for shard, kind in classes:
                shard.__class__ = kind
        return type(result)(map(cls.adopt, result)) if type(result) in (tuple, list) else cls.adopt(result)

    @classmethod
    def __tensor_unflatten__(cls, *parts: Any) -> Any:
        """Rebuild a tensor with its class, as `torch.compile` requires."""
        return cls.adopt(DTensor.__tensor_unflatten__(*parts))

    @classmethod
    def adopt(cls, value: Any) -> Any:
        """Give a plain `DTensor` this class."""
        if type(value) is DTensor:
            value.__class__ = cls
        return value


class GradientShard(Shard):
    """A sharded gradient, or a tensor that was computed from one. A norm or a mean of it covers all shards."""

    __slots__ = ()

    @classmethod
    def adopt(cls, value: Any) -> Any:
        if type(value) is DTensor and value.dim() == 0 and _is_partial(value):
            mesh = value.device_mesh
            value = DTensor.from_local(_whole(value), mesh, [Replicate()] * mesh.ndim)
        return super().adopt(value)


class WholeScalars(TorchFunctionMode):
    """Within this context, a norm or a mean of a shard is an ordinary tensor, which can be logged and combined."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) in (tuple, list):
            return type(result)(map(_whole_if_scalar, result))
        return _whole_if_scalar(result)


def explain(error: Exception) -> str | None:
    """Give the cause and the remedy for the error that PyTorch raises where a shard meets an ordinary tensor."""
    signs = ("DTensor", "No backend type associated with device type cpu")  # the second is of an offloaded shard
    if not any(sign in str(error) for sign in signs) or isinstance(error, MisconfigurationException):
        return None
    if re.search("nll_loss(2d)?_backward", str(error)):
        return (
            "The loss was computed within `loss_parallel()`, so its backward pass must run within that context too."
            " Under the Trainer, override the LightningModule's `backward`, and call `super().backward` within it."
            f" PyTorch said: {error}"
        )
    if re.search(r"aten\._fused_(adam|sgd|adagrad)", str(error)):
        return (
            "An optimizer with `fused=True` cannot update split and whole weights together. Leave that argument out,"
            f" or give each kind a parameter group of its own. PyTorch said: {error}"
        )
    return (
        "FSDP shards weights and gradients except while their own block runs, and tensor parallelism always does. This"
        " code uses a shard as if it were whole. Call `full_tensor()` on it on every rank, or use"
        f' `strategy="hpu_fast_ddp"`, which keeps the weights whole. PyTorch said: {error}'
    )


def _mean(values: Tensor, *where: Any, **options: Any) -> Any:
    """Divide a sum. HCCL has no average, and torch 2.9 gives shards of unequal size the same weight in one."""
    total = (aten.sum.dim_IntList if where else aten.sum.default)(values, *where, **options)
    total.to_local().div_(values.numel() // max(total.numel(), 1))
    return total


def _layout(tensor: Tensor) -> Any:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None


def _whole(shard: DTensor) -> Tensor:
    layout = {"shape": shard.shape, "stride": shard.stride()}
    on_card = DTensor.from_local(shard.to_local(), shard.device_mesh, shard.placements, **layout)  # type: ignore[arg-type]
    return shards.whole(on_card)


def _shards_among(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, Shard):
            yield value
        elif type(value) in (list, tuple):
            yield from _shards_among(value)


def _local_if_number(value: Any) -> Any:
    if not (isinstance(value, DTensor) and value.dim() == 0):
        return value
    _require_whole(value)
    return value.to_local()


def _whole_if_scalar(value: Any) -> Any:
    return shards.whole(value) if isinstance(value, DTensor) and value.dim() == 0 else value


def _is_partial(tensor: DTensor) -> bool:
    return tensor.device_mesh.size() > 1 and any(placement.is_partial() for placement in tensor.placements)


def _require_whole(number: DTensor) -> None:
    """Refuse one shard's share of a number. Completing it would wait for ever where one rank asks, as for printing."""
    if _is_partial(number):
        raise MisconfigurationException(
            "This number covers only this rank's shard of the weights. Call `full_tensor()` on it first,"
            ' on every rank, or use `strategy="hpu_fast_ddp"`.'
        )
