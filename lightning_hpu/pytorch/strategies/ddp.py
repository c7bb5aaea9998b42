from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import torch_internals
from lightning_hpu._core.distributed import ddp_guard, replicas
from lightning_hpu._core.parameters import of_optimizers

from .._lightning import DDPStrategy, register_ddp_comm_hook
from .card_hooks import CardHooks
from .rank_hooks import RankHooks

_STARTS = {"": {}, "_spawn": {"start_method": "spawn"}, "_fork": {"start_method": "fork"}}
_STARTS["_notebook"] = _STARTS["_fork"]
_SEARCHES = {
    "": {},
    **{f"_find_unused_parameters_{str(on).lower()}": {"find_unused_parameters": on} for on in (True, False)},
}


class HPUDDPStrategy(CardHooks, RankHooks, DDPStrategy):
    """PyTorch's DistributedDataParallel on Gaudi. It takes `gaudi_config` and the arguments of `DDPStrategy`."""

    strategy_name = "hpu_ddp"
    variants: ClassVar[dict[str, dict[str, Any]]] = {
        f"hpu_ddp{start}{search}": {**_STARTS[start], **_SEARCHES[search]} for start in _STARTS for search in _SEARCHES
    }
    model: Any

    @override
    def determine_ddp_device_ids(self) -> None:
        """Given ids, Lightning opens a CUDA stream."""

    @override
    def _register_ddp_hooks(self) -> None:
        """Lightning registers them on CUDA only."""
        register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)

    @override
    def configure_ddp(self) -> None:
        if not self.model.automatic_optimization and not self._ddp_kwargs.get("static_graph"):
            # With several optimizers, each backward pass reaches only some of the parameters.
            self._ddp_kwargs.setdefault("find_unused_parameters", True)
        self._local = replicas.local_parameters(self.model)
        self._averaged = {id(p): p for p in self.model.parameters() if p.requires_grad and id(p) not in self._local}
        super().configure_ddp()
        ddp_guard.watch(self.model)

    def _unfrozen(self) -> Iterator[Tensor]:
        """DDP averages only the parameters that were trained when it wrapped the model."""
        left_out = (p for p in of_optimizers(self.optimizers) if id(p) not in self._averaged)
        return (p for p in left_out if p.requires_grad and id(p) not in self._local)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        waits_for_frozen = not self.model.find_unused_parameters and self.model.module.automatic_optimization
        waits_for_frozen = waits_for_frozen and not all(p.requires_grad for p in self._averaged.values())
        own = set(map(id, self.model.parameters())) if (unfrozen := list(self._unfrozen())) else set()
        if waits_for_frozen or any(id(parameter) in own for parameter in unfrozen):
            torch_internals.retire_ddp(self.model)
            self.model = self.model.module
            self.configure_ddp()

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        ddp_guard.check(self.optimizers, averages_unfrozen=True)
        super().pre_backward(closure_loss)

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        if self.model.require_backward_grad_sync:
            for parameter in self._unfrozen():  # within this very step
                if parameter.grad is not None:
                    self.reduce(parameter.grad)
        super().post_backward(closure_loss)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        closure = replicas.with_one_loss(closure, optimizer, self.reduce)
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    @override
    def share_buffers(self) -> None:
        """DDP would do so in its next forward pass, which a rank without validation data never makes."""
        if self.model.broadcast_buffers:
            super().share_buffers()
        self.model.require_forward_param_sync = False

    @override
    def explain(self, error: Exception) -> str | None:
        if "Expected to have finished reduction in the prior iteration" not in str(error):
            return None
        return (
            "Some trained parameters got no gradient in a step, and DDP waits for all of them. Use"
            ' `strategy="hpu_fast_ddp"`, or `"hpu_ddp_find_unused_parameters_true"`.'
        )

    @override
    def teardown(self) -> None:
        self._averaged = {}
        super().teardown()
