"""What one layer of experts asks of a card in lazy mode, in each implementation. These are counts, on the emulator."""

import math
import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import lightning_hpu
from lightning_hpu import emulator
from lightning_hpu._core import library_internals, stalls
from lightning_hpu._core.layers import experts
from lightning_hpu.diagnostics import work
from lightning_hpu.utilities import mark_step

from .harness import Result

_WIDTH, _INNER_WIDTH, _STEPS = 256, 128, 4
# The experts, those that each token chooses, the tokens, and whether it trains.
_WORK = {
    "decoding, 2 of 8 as Mixtral": (8, 2, 1, False),
    "decoding, 8 of 128 as Qwen3": (128, 8, 1, False),
    "decoding 16 rows, 8 of 128": (128, 8, 16, False),
    "training on 256 tokens, 2 of 8": (8, 2, 256, True),
}
_OF_TRANSFORMERS = ("eager", "grouped_mm", "batched_mm")
_HEADER = (
    "| Work | Implementation | FLOPs over the least | MB moved | Operators | Launches | Compilations | Host waits |"
)


class Cost(NamedTuple):
    """Of one step after the first two. The least FLOPs are those of the chosen experts, without recomputation."""

    flops_over_least: float
    megabytes: float
    operators: float
    launches: float
    compilations: float
    host_waits: float


def run(device: str) -> Iterator[Result | str]:
    if device != "cpu":
        return
    os.environ["PT_HPU_LAZY_MODE"] = "1"
    lightning_hpu.emulate()
    table = [_HEADER, "|---" * 8 + "|"]
    for name, sizes in _WORK.items():
        costs = {kind: cost(kind, *sizes) for kind in (*_OF_TRANSFORMERS, "fixed shapes", "kernel")}
        table += [f"| {name} | {kind} | {' | '.join(map(_shown, one))} |" for kind, one in costs.items()]
        if name.startswith("decoding"):
            yield Result(f"{name}: FLOPs over the chosen experts'", [costs["kernel"].flops_over_least], at_most=1.0)
    yield "\n" + "\n".join(table) + "\n"


def _shown(value: float) -> str:
    return "not counted" if math.isnan(value) else f"{value:.3g}"


def cost(implementation: str, count: int, chosen: int, tokens: int, trains: bool) -> Cost:
    """Count steps with random routing, in a process that emulates a card."""
    torch.manual_seed(0)
    layer = MixtralExperts(MixtralConfig(hidden_size=_WIDTH, intermediate_size=_INNER_WIDTH, num_local_experts=count))
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    layer.to("hpu", torch.bfloat16)
    name = implementation if implementation in _OF_TRANSFORMERS else experts.IMPLEMENTATION
    library_internals.use_experts(layer.config, name)
    launches: list[Any] = []

    def note(operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        is_on_card = any(isinstance(x, torch.Tensor) and not x.is_cpu for x in stalls.flattened([*args, result]))
        if is_on_card and not operator.is_view and "empty" not in operator.name():
            launches.append((operator, args, result if isinstance(result, tuple) else (result,), 1))

    with experts.converted(layer) if implementation == "kernel" else nullcontext(), torch.set_grad_enabled(trains):
        for step in range(-2, _STEPS):
            if step == 0:
                before, launches[:] = emulator.counts(), []
            shares, table = (x.to("hpu") for x in torch.randn(tokens, count).softmax(1).topk(chosen))
            x = torch.randn(tokens, _WIDTH).bfloat16().to("hpu").requires_grad_(trains)
            with stalls.OperatorWatcher(note):
                output = layer(x, table, shares.requires_grad_(trains))
                if trains:
                    torch.autograd.grad(output, [x, shares, *layer.parameters()], x.detach())
            mark_step()
    counts, done = emulator.counts() - before, work.count(launches, ())
    least = 2 * tokens * chosen * 3 * _WIDTH * _INNER_WIDTH * (3 if trains else 1)
    totals = done.flops / least, done.bytes_moved / 1e6, done.operators
    if not done.flops:  # `grouped_mm` loops over the experts within one operator, which cannot be watched
        totals = math.nan, math.nan, math.nan
    return Cost(*(total / _STEPS for total in (*totals, counts.flushes, counts.compilations, counts.host_syncs)))
