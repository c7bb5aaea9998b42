"""Writes some gradients, already divided by the number of ranks, into one new tensor."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hpu._core import torch_internals
from lightning_hpu._core.update import graphs


class Plan(NamedTuple):
    """All that decides a slice's values, besides its gradients."""

    ranks: int
    dtype: torch.dtype
    # For each gradient that lies in another order than its dimensions, as in channels-last: its place and that order.
    orders: tuple[tuple[int, tuple[int, ...]], ...] = ()


class Packing:
    """Packs in one launch on a card in eager mode, and otherwise in two."""

    def __init__(self, most_slices: int) -> None:
        self._graphs = graphs.Graphs("The packing of gradients", compiled_at_once=2 * most_slices)

    @torch_internals.hidden_from_dynamo
    def __call__(self, plan: Plan, gradients: Sequence[Tensor], *, will_recur: bool) -> Tensor:
        with graphs.as_kernel():
            graph = None
            if will_recur and all(map(graphs.is_plain, gradients)) and graphs.are_wanted():
                graph = self._graphs.find(_pack, plan, gradients, partial(_trial, plan, gradients))
            packed: Tensor = (graph(*gradients) if graph else _pack(plan, *gradients))[0]
            return packed


def _pack(plan: Plan, *gradients: Tensor) -> tuple[Tensor]:
    ordered = list(gradients)
    for place, order in plan.orders:
        ordered[place] = ordered[place].permute(order)
    joined = torch_internals.flatten_dense_tensors(ordered)  # of a single tensor, this is a view
    joined = joined.to(torch.promote_types(joined.dtype, plan.dtype))
    return ((joined.div_(plan.ranks) if ordered[1:] else joined / plan.ranks).to(plan.dtype),)


def _trial(plan: Plan, gradients: Sequence[Tensor], graph: graphs.Graph) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Compare in parts, whose differences take little memory."""
    (actual,), (expected,) = graph(*gradients), _pack(plan, *gradients)
    parts = expected.chunk(8)
    return zip(actual.chunk(8), parts, parts, strict=True)
