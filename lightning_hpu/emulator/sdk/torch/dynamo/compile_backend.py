"""`hpu_backend`: each traced graph runs as one unit, so it counts as one compilation per set of shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import register_backend

from lightning_hpu.emulator.runtime import core

from ..utils.internal import is_lazy

__all__: list[str] = []


def _as_one_graph(traced: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
    from functorch.compile import make_boxed_func

    # A trace may expect other strides of an hpu result than the host's kernel gives.
    for node in traced.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
    traced.recompile()

    def run(*inputs: Any) -> Any:
        before = core.gather(True)
        try:
            return traced.forward(*inputs)
        finally:
            core.gather(before)

    return make_boxed_func(run)


def _compile(traced: torch.fx.GraphModule, example_inputs: list[Any], **options: Any) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd  # takes a second, which most runs can save

    if is_lazy():
        raise RuntimeError("torch.compile needs eager mode: set PT_HPU_LAZY_MODE=0.")
    return aot_autograd(fw_compiler=_as_one_graph, keep_inference_input_mutations=True)(traced, example_inputs)


register_backend(_compile, name="hpu_backend")
