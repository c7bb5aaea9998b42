"""What a step asks of a card, counted from its operators and collectives."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from lightning_hpu._core import torch_internals
from lightning_hpu._core.stalls import flattened

_FLOPS_PER_BYTE = 150  # below this, a matrix product waits for memory on both cards
_LOOKUPS = {"embedding", "index", "index_select", "gather"}  # they read only what they return
_PARTIAL_WRITES = {"index_copy_", "index_put_", "_index_put_impl_", "index_add_", "scatter_", "scatter_add_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_zero_", "bernoulli_", "normal_", "uniform_"}


@dataclass
class Work:
    """Bytes are those that each operator reads and writes, as if none were fused with another."""

    flops_32: float = 0
    flops_16: float = 0
    flops_8: float = 0
    matrix_bytes: float = 0
    # The part of the above in products that are bound by memory, as in decoding.
    streamed_bytes: float = 0
    streamed_flops: float = 0
    other_bytes: float = 0
    operators: float = 0
    collectives: float = 0
    collective_bytes: float = 0
    # What one card sends, in units of what one link to a peer carries.
    link_bytes: float = 0
    convolution_flops: float = 0  # among the FLOPs above

    @property
    def flops(self) -> float:
        return self.flops_32 + self.flops_16 + self.flops_8

    @property
    def bytes_moved(self) -> float:
        return self.matrix_bytes + self.other_bytes

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> "Work":
        return Work(*(value * factor for value in astuple(self)))


def count(launches: Iterable[Any], collectives: Iterable[Any]) -> Work:
    """Of what `emulator.shapes.take` gives."""
    work = Work()
    for operator, arguments, results, calls in launches:
        name = operator.overloadpacket.__name__
        flops, moved = _flops(operator, arguments, results) * calls, _bytes(name, arguments, results) * calls
        work.operators += calls * (name != "_local_scalar_dense")
        if not flops:
            work.other_bytes += moved
            continue
        kind = f"flops_{min(32, 8 * arguments[0].element_size())}"
        setattr(work, kind, getattr(work, kind) + flops)
        work.matrix_bytes += moved
        work.convolution_flops += flops * ("convolution" in name)
        if flops < _FLOPS_PER_BYTE * moved:
            work.streamed_bytes += moved
            work.streamed_flops += flops
    for name, size, ranks in collectives:
        work += of_collective(name, size, ranks)
    return work


def of_collective(name: str, size: float, ranks: int) -> Work:
    """Each of a host's 8 cards has a link to every other one, and as much again to other hosts."""
    if ranks == 1:
        return Work()
    sent = size * (ranks - 1) / ranks * (2 if name.startswith("allreduce") else 1)
    return Work(collectives=1, collective_bytes=size, link_bytes=sent / min(ranks - 1, 7) + sent / 8 * (ranks > 8))


def _flops(operator: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> float:
    name = operator.overloadpacket.__name__
    if not results:
        return 0
    if name == "fp8_gemm_v2":
        return 2 * results[0].numel() * arguments[0].shape[-2 if arguments[1] else -1]
    if name.startswith("sdpa_"):
        is_backward = name.endswith("bwd")
        query, key, value = arguments[is_backward : is_backward + 3]
        widths = (query.shape[-1] + value.shape[-1]) * (2 if is_backward else 1)
        widths += query.shape[-1] * (name == "sdpa_recomp_bwd")  # it works the scores out again
        return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * widths
    if name.startswith("mixture_of_experts"):  # the backward pass runs the chosen experts again
        is_backward = name.endswith("bwd")
        _, table, _, gate_up, down = arguments[is_backward : is_backward + 5]
        return 2 * table.numel() * (gate_up[0].numel() + down[0].numel()) * (3 if is_backward else 1)
    if (formula := flop_registry.get(operator.overloadpacket)) is None:
        return 0
    positional = [not argument.kwarg_only for argument in torch_internals.schema_of(operator).arguments]
    given = [value for value, is_positional in zip(arguments, positional, strict=True) if is_positional]
    return float(formula(*given, out_val=results[0] if len(results) == 1 else results))


def _bytes(name: str, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> float:
    if name in _LOOKUPS:
        return 2 * _size(results) + _size(arguments[1:])
    if name in _PARTIAL_WRITES:
        return 2 * _size(arguments[1:])
    written = _size(results or arguments[:1])
    if name.startswith("mixture_of_experts"):
        *given, table, shares, gate_up, down = arguments[: 5 + name.endswith("bwd")]
        # The share of the experts that some token has chosen, if the router has no favourites.
        in_use = 1 - (1 - table.shape[1] / len(down)) ** len(table)
        return _size([*given, table, shares]) + in_use * _size([gate_up, down]) + written
    return _size(arguments[1:] if name in _OVERWRITES else arguments) + written


def _size(values: Iterable[Any]) -> int:
    """What `expand` has repeated is read once."""
    tensors = [value for value in flattened(values) if isinstance(value, Tensor) and value.layout == torch.strided]
    counts = [math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride) for x in tensors]
    return sum(number * tensor.element_size() for number, tensor in zip(counts, tensors, strict=True))
