"""The few functions that recipes and users share."""

import argparse
import os
import sys
from collections.abc import Mapping
from typing import Any

from lightning.fabric.utilities.rank_zero import rank_zero_info
from torch import Tensor, nn

from lightning_hpu._core import bridge, checkpoints, config, settings
from lightning_hpu._core.atomic import find_whole, replacing
from lightning_hpu._core.kernels import attention
from lightning_hpu._core.layers.fp8_weights import quantize_to_fp8
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.stored import StoredCheckpoint
from lightning_hpu._core.parameters import convert_parameters
from lightning_hpu.config import GaudiConfig
from lightning_hpu.pytorch._internals import ends_step, is_logging_step
from lightning_hpu.pytorch._internals.sigterm import defer_sigterm

__all__ = [
    "StoredCheckpoint",
    "attention_calls",
    "convert_parameters",
    "defer_sigterm",
    "ends_step",
    "find_whole",
    "gather_state_dict",
    "is_logging_step",
    "mark_step",
    "quantize_to_fp8",
    "replacing",
    "restart_with_gaudi_settings",
    "use_default_switches",
]


def attention_calls() -> dict[str, int]:
    """How often this process ran attention on the card: under `"fused"`, and under each reason for the plain path.

    A call in a compiled graph or an HPU graph counts when the graph is made, and not when it runs again.
    """
    return dict(attention.calls)


def mark_step() -> None:
    """In lazy mode, end the graph gathered so far and launch it. In eager mode, and without Gaudi, do nothing."""
    if bridge.is_loaded():
        bridge.mark_step()


def gather_state_dict(module: nn.Module) -> dict[str, Tensor]:
    """Whole weights on the CPU, with their ties. Call it on every rank: only rank 0 gets those that are sharded."""
    state = shards.gather_on_rank_zero(module.state_dict(keep_vars=True))
    return dict(checkpoints.map_tensors(state, lambda tensor: tensor.detach().cpu()))


def use_default_switches(strategy: Any, switches: Mapping[str, Mapping[str, Any]]) -> None:
    """Give an HPU strategy the switches listed under `"lazy"` or `"eager"`, unless the user has chosen their own.

    A switch that the strategy refuses is left out, with a message.
    """
    if getattr(strategy, "gaudi_config", None) != GaudiConfig() or config.VARIABLE in os.environ:
        return
    chosen = dict(switches.get("lazy" if bridge.is_lazy() else "eager", {}))
    refused = [name for name in strategy.refused_switches if chosen.get(name) not in (None, False, config.AUTO)]
    if refused:
        rank_zero_info(f"{type(strategy).__name__} runs without the preset's {', '.join(refused)}.")
    strategy.gaudi_config = GaudiConfig(**{name: value for name, value in chosen.items() if name not in refused})
    strategy.check_switches()


def restart_with_gaudi_settings() -> None:
    """Give this program the options of `lightning-hpu run`, such as `--emulate`, `--lazy` and `--recommended`.

    Call it first. The bridge may have loaded with torch, so if any of them is given the program starts anew.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    settings.add_arguments(parser)
    given, rest = parser.parse_known_args()
    if any(vars(given).values()):
        program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, [sys.executable, *program, *rest], settings.environment(given))
