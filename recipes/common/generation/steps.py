"""A piece of work in fixed shapes, which a strategy can replay from a graph or compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_hpu.utilities import mark_step

SpeedUp = Callable[[nn.Module], None]


def steps_between_checks(device: torch.device) -> int:
    """Asking whether rows are done makes the host wait for the device, unless the host is the device."""
    return 1 if device.type == "cpu" else 8


class Step:
    """Calls `function` through a module, since that is what `speed_up` takes. In lazy mode it is one graph."""

    def __init__(self, function: Callable[..., Any], device: torch.device, speed_up: SpeedUp | None) -> None:
        self._module, self._is_hpu = DecodingStep(function), device.type == "hpu"
        if speed_up is not None:
            speed_up(self._module)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        if not self._is_hpu:
            return self._module(*inputs)
        mark_step()
        result = self._module(*inputs)
        mark_step()
        return result


class DecodingStep(nn.Module):
    """The model is no child of this, so a replay spends no time on walking its modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def cuda_graph(step: nn.Module) -> None:
    """The `speed_up` for a GPU. It replays the per-token steps, which take no input; prompts run as usual."""
    graph: torch.cuda.CUDAGraph | None = None
    is_warm = False
    run = step.forward

    def call(*inputs: torch.Tensor) -> Any:
        nonlocal graph, is_warm
        if inputs or not is_warm:
            is_warm = True
            return run(*inputs)
        if graph is None:
            graph = torch.cuda.CUDAGraph()
            torch.clear_autocast_cache()  # casts of weights belong in the graph
            with torch.cuda.graph(graph):
                run()
            torch.clear_autocast_cache()
        return graph.replay()

    step.forward = call
