"""PyTorch's DistributedDataParallel, kept right when layers are frozen, unfrozen or moved."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import torch_internals
from lightning_hpu._core.distributed import collectives
from lightning_hpu._core.parallel import replicas
from lightning_hpu._core.parallel.base import Backward
from lightning_hpu._core.parallel.ranks import SeveralRanks
from lightning_hpu._core.parameters import of_optimizers
from lightning_hpu._core.runtime import Runtime

_STARTS = {"": {}, "_spawn": {"start_method": "spawn"}, "_fork": {"start_method": "fork"}}
_STARTS["_notebook"] = _STARTS["_fork"]
_SEARCHES = {
    "": {},
    **{f"_find_unused_parameters_{str(on).lower()}": {"find_unused_parameters": on} for on in (True, False)},
}
VARIANTS: dict[str, dict[str, Any]] = {
    f"hpu_ddp{start}{search}": {**_STARTS[start], **_SEARCHES[search]} for start in _STARTS for search in _SEARCHES
}
"""The names under which both adapters register their strategy, with its arguments."""


class DDP(SeveralRanks):
    """Leaves averaging and buffers to DDP. `options` are the arguments of `DistributedDataParallel`."""

    name = "DDP"

    def __init__(self, runtime: Runtime, options: dict[str, Any]) -> None:
        super().__init__(runtime)
        self.options = options

    @override
    def _wrap(self, module: nn.Module) -> nn.Module:
        return FollowingDDP(module, self.options, lambda: self.optimizers)

    @override
    def _backward(self, loss: Tensor, run: Backward, averages_at_once: bool) -> None:
        try:
            run(loss)
        except Exception:
            for wrapper in self.wrappers:
                wrapper.is_interrupted = True
            raise
        for wrapper in self.wrappers:
            wrapper.average_unfrozen()

    @override
    def average(self, optimizer: Optimizer) -> None:
        for wrapper in self.wrappers:
            wrapper.refuse_moved()
        super().average(optimizer)


class FollowingDDP(DistributedDataParallel):
    """Sets itself up anew when other parameters are trained. Stock DDP knows only those that were when it began.

    Attributes:
        is_interrupted: A backward pass has raised, and DDP would wait for the rest of it.
        is_prepared: The caller has told DDP of the backward pass that it runs within the forward pass.
    """

    is_prepared = _is_in_forward = False

    def __init__(
        self, module: nn.Module, options: dict[str, Any], optimizers: Callable[[], Sequence[Optimizer]]
    ) -> None:
        self._start(module, options, optimizers, None, [])

    def _start(self, module: nn.Module, options: dict[str, Any], optimizers: Any, hook: Any, also: list[Any]) -> None:
        """Set DDP up for the trained parameters, and `also` for these frozen ones."""
        if not (also or any(parameter.requires_grad for parameter in module.parameters())):
            # DDP takes no model that is frozen as a whole, such as a moving average.
            also = sorted(filter(torch.is_floating_point, module.parameters()), key=torch.numel)[:1]
        for parameter in also:
            parameter.requires_grad_(True)
        super().__init__(module, **options)
        self._options, self._optimizers, self._hook = options, optimizers, hook
        if hook is not None:
            _forget_buckets(hook[0])
            self.register_comm_hook(*hook)
        self._note_parameters()
        for parameter in also:
            parameter.requires_grad_(False)

    def _note_parameters(self) -> None:
        local = replicas.local_parameters(self.module)
        self._shared = [parameter for parameter in self.module.parameters() if id(parameter) not in local]
        self._hooked = _accumulators(self._shared)  # None for those that DDP does not average
        self.is_interrupted, self._noticed_pass = False, -1
        self._handles = []
        if not getattr(self.module, "automatic_optimization", True):  # its step runs backward within our `forward`
            notice = weakref.WeakMethod(self._notice_backward)
            for accumulator in filter(None, self._hooked):
                self._handles.append(accumulator.register_hook(lambda *_: (method := notice()) and method()))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_hooked": None, "_handles": None, "_optimizers": tuple}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_parameters()

    @override
    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        # PyTorch knows its bfloat16 hooks by name, and refuses them without NCCL. HCCL reduces that type too.
        is_refused = getattr(hook, "__name__", "").startswith("bf16_compress")
        super().register_comm_hook(state, (lambda state, bucket: hook(state, bucket)) if is_refused else hook)
        self._hook = state, hook

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._follow_freezing()
        self._is_in_forward = True
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._is_in_forward = False

    def _notice_backward(self) -> None:
        """Average after a backward pass within the forward pass that DDP has not been told of."""
        is_unseen = self._is_in_forward and self.require_backward_grad_sync and not self.is_prepared
        if is_unseen and self._noticed_pass != torch_internals.current_backward_pass():
            self._noticed_pass = torch_internals.current_backward_pass()
            torch_internals.after_this_backward_pass(lambda: self._average_by_hand(self._shared))

    @torch.compiler.disable
    def _follow_freezing(self) -> None:
        if not self.is_interrupted:
            self._refuse_unfinished()
        unfrozen = self._unfrozen()
        frozen = [p for p, hooked in zip(self._shared, self._hooked, strict=True) if hooked and not p.requires_grad]
        # A model that is frozen as a whole, as a GAN's critic is in turn, gets no gradient for DDP to wait beside.
        waits = frozen and not self.find_unused_parameters and any(p.requires_grad for p in self._shared)
        if not (unfrozen or waits or self.is_interrupted):
            return
        options, held = self._options, set(of_optimizers(self._optimizers()))
        if held and not held.issuperset(unfrozen) and not self.static_graph:  # such as a teacher, which gets none
            options = {**options, "find_unused_parameters": True}
        kept = frozen if options.get("find_unused_parameters") else []  # they may come back
        syncs, is_training = self.require_backward_grad_sync, self.training
        torch_internals.retire_ddp(self)
        for handle in self._handles:
            handle.remove()
        self._start(self.module, options, self._optimizers, self._hook, kept)
        self.require_backward_grad_sync, self.training = syncs, is_training

    def _refuse_unfinished(self) -> None:
        try:
            torch_internals.require_finished_reduction(self)
        except RuntimeError as error:
            raise MisconfigurationException(
                "Some trained parameters got no gradient in a step, and DDP waits for all of them. Use"
                ' `strategy="hpu_fast_ddp"`, or `"hpu_ddp_find_unused_parameters_true"`.'
            ) from error

    def _unfrozen(self) -> list[Tensor]:
        return [p for p, hooked in zip(self._shared, self._hooked, strict=True) if not hooked and p.requires_grad]

    def average_unfrozen(self) -> None:
        """Average the gradients of the parameters that were unfrozen within the forward pass, too late for DDP."""
        if self.require_backward_grad_sync:
            self._average_by_hand(self._unfrozen())

    def _average_by_hand(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            if parameter.requires_grad and parameter.grad is not None:
                collectives.all_reduce(parameter.grad.detach(), parameter.device, self.process_group, "mean")

    @property
    def syncs(self) -> bool:
        """Whether a backward pass averages the gradients."""
        return self.require_backward_grad_sync

    def refuse_moved(self) -> None:
        """Refuse parameters that have a new gradient accumulator, on which DDP has no hook, and so averages nothing."""
        pairs = zip(self._shared, self._hooked, _accumulators(self._shared), strict=True)
        moved = {parameter for parameter, before, now in pairs if before and now and now is not before}
        if moved and self.process_group.size() > 1 and not moved.isdisjoint(of_optimizers(self._optimizers())):
            raise MisconfigurationException(
                "Parameters were moved to another device or type after DDP had wrapped the model, and DDP no longer"
                " averages their gradients. Leave the model on the card and in its type, and convert a copy."
            )

    def share_buffers(self) -> None:
        """Share them now. DDP would in its next forward pass, which a rank without validation data never makes."""
        if self.broadcast_buffers:
            replicas.broadcast(self.module)
        self.require_forward_param_sync = False


def _forget_buckets(state: object) -> None:
    """Drop what PowerSGD keeps for each bucket, and have it wait the two steps in which DDP lays out new ones."""
    if isinstance(state, PowerSGDState):
        state.error_dict, state.p_memory_dict, state.q_memory_dict = {}, {}, {}
        state.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + 2)


def _accumulators(parameters: Sequence[Tensor]) -> list[Node | None]:
    """Return each parameter's gradient accumulator, or None if it is frozen. `get_gradient_edge` would launch."""
    with torch.enable_grad():
        found: list[Node | None] = _Edges.apply(*parameters)
    return found or [None] * len(parameters)  # autograd records nothing if all are frozen


class _Edges(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> list[Node | None]:
        return [node for node, _ in ctx.next_functions]
