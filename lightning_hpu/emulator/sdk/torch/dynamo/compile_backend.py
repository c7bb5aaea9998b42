"""`hpu_backend`: a traced graph is one launch, but an operator that the backend lacks runs between its parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import register_backend

from lightning_hpu.emulator import cpu_fallbacks, custom_operators, shapes
from lightning_hpu.emulator.runtime import core

from ..utils.internal import is_lazy

__all__: list[str] = []

_ALWAYS_EAGER = {"_foreach_addcmul", "_foreach_addcdiv", "index", "nonzero", "_unique2", "bincount"}
_LARGEST_REDUCED_BATCH = 124
_KEY = torch._C.DispatchKey.HPU

_own_kernels: dict[str, Any] = {}
_later_than: set[str] = set()


def keep_own_kernels() -> None:
    """A compiled graph does not pass the dispatcher, so a kernel that is registered later cannot repair it."""
    _later_than.update(torch.library._impls)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("HPU"):
        if name.startswith("aten::"):
            _own_kernels[name] = torch.library.get_kernel(name, "HPU")


def _was_replaced(op: Any) -> bool:
    entry = f"{op.name().replace('::', '/')}/HPU"
    return op.name() in _own_kernels and entry in torch.library._impls and entry not in _later_than


def _with_own_kernel(op: Any) -> Callable[..., Any]:
    def card_kernel(*args: Any, **kwargs: Any) -> Any:
        return _own_kernels[op.name()].call_boxed(torch._C.DispatchKeySet(_KEY), *args, **kwargs)

    return card_kernel


def _runs_eagerly(op: Any) -> bool:
    name = op.overloadpacket.__name__
    lacks_kernel = name.startswith("_foreach_") and op.name() not in _own_kernels
    is_on_cpu = op.name().removeprefix("aten::") in cpu_fallbacks.operators(lazy=False)
    return name in _ALWAYS_EAGER or lacks_kernel or is_on_cpu


def _between_graphs(op: Any) -> Callable[..., Any]:
    def eager_operator(*args: Any, **kwargs: Any) -> Any:
        core.gather(False)
        try:
            return op(*args, **kwargs)
        finally:
            core.gather(True)

    return eager_operator


def _refuse_large_all_reduce(node: Any) -> None:
    if str(node.target).startswith("_c10d_functional.all_reduce"):
        shape = node.all_input_nodes[0].meta["val"].shape
        if len(shape) > 1 and shape[0] > _LARGEST_REDUCED_BATCH:
            raise RuntimeError(
                f"On a card, an all-reduce in a compiled graph is wrong for batches above {_LARGEST_REDUCED_BATCH}."
            )


def _is_on_card(node: Any) -> bool:
    values = torch.utils._pytree.tree_leaves([given.meta.get("val") for given in node.all_input_nodes])
    return any(isinstance(value, torch.Tensor) and value.device.type == "hpu" for value in values)


def _eager_nodes(traced: torch.fx.GraphModule) -> set[Any]:
    lacking = {op for op in {node.target for node in traced.graph.nodes} if _is_operator(op) and _runs_eagerly(op)}
    return {node for node in traced.graph.nodes if node.target in lacking and _is_on_card(node)}


def _without_eager_nodes(traced: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
    for node in _eager_nodes(traced):
        raise AssertionError(f"Node: {node} requires fallback: True")
    return _as_one_graph(traced, example_inputs)


def _as_one_graph(traced: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
    from functorch.compile import make_boxed_func

    places = {node: place for place, node in enumerate(traced.graph.find_nodes(op="placeholder"))}
    copies = traced.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    written = [places[node.args[0]] for node in copies if node.args[0] in places]
    eager = _eager_nodes(traced)
    for node in traced.graph.nodes:
        _refuse_large_all_reduce(node)
        if node in eager:
            node.target = _between_graphs(node.target)
        # A trace may expect other strides of an hpu result than the host's kernel gives.
        elif node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
        elif _is_operator(node.target) and _was_replaced(node.target) and _is_on_card(node):
            node.target = _with_own_kernel(node.target)
    traced.recompile()

    def run(*inputs: Any) -> Any:
        with custom_operators.one_launch():
            if not shapes.is_active:
                return traced.forward(*inputs)
            with shapes.uncounted():
                results = traced.forward(*inputs)
            read = [x for place, x in enumerate(inputs) if isinstance(x, torch.Tensor) and place not in written]
            made = [x for x in results if isinstance(x, torch.Tensor) and not any(x is given for given in inputs)]
            torch.ops.hpu._fused_([inputs[place] for place in written], read + made)  # each of these moves once
            return results

    return make_boxed_func(run)


def _is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def _compile(traced: torch.fx.GraphModule, example_inputs: list[Any], **settings: Any) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd  # takes a second, which most runs can save

    if is_lazy():
        raise RuntimeError("torch.compile needs eager mode: set PT_HPU_LAZY_MODE=0.")
    options = settings.get("options") or {}
    compiler = _as_one_graph if options.get("use_eager_fallback", True) else _without_eager_nodes
    return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)(traced, example_inputs)


register_backend(_compile, name="hpu_backend")
