"""`hpu_backend`: each traced graph runs as one unit, so it counts as one compilation per set of shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import register_backend

from lightning_hpu.emulator.runtime import core

from ..utils.internal import is_lazy

__all__: list[str] = []

_FAULTY = """gather sort topk argmax argmin max min amax amin maximum minimum norm linalg_vector_norm
max_pool2d_with_indices max_pool3d_with_indices"""
_LARGEST_REDUCED_BATCH = 124
_KEY = torch._C.DispatchKey.HPU

_own_kernels: dict[Any, Callable[..., Any]] = {}


def keep_own_kernels() -> None:
    """A compiled graph does not pass the dispatcher, so a kernel that is registered later cannot repair it."""
    for packet in (getattr(torch.ops.aten, name) for name in _FAULTY.split()):
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(_KEY):
                _own_kernels[op] = _calling(torch.library.get_kernel(op, "HPU"))


def _calling(kernel: Any) -> Callable[..., Any]:
    def card_kernel(*args: Any, **kwargs: Any) -> Any:
        return kernel.call_boxed(torch._C.DispatchKeySet(_KEY), *args, **kwargs)

    return card_kernel


def _refuse_large_all_reduce(node: Any) -> None:
    if str(node.target).startswith("_c10d_functional.all_reduce"):
        shape = node.all_input_nodes[0].meta["val"].shape
        if len(shape) > 1 and shape[0] > _LARGEST_REDUCED_BATCH:
            raise RuntimeError(
                f"On a card, an all-reduce in a compiled graph is wrong for batches above {_LARGEST_REDUCED_BATCH}."
            )


def _as_one_graph(traced: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
    from functorch.compile import make_boxed_func

    for node in traced.graph.nodes:
        _refuse_large_all_reduce(node)
        if node.target in _own_kernels and node.all_input_nodes[0].meta["val"].device.type == "hpu":
            node.target = _own_kernels[node.target]
        # A trace may expect other strides of an hpu result than the host's kernel gives.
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
