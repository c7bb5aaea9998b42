"""PyTorch's DDP under the Trainer."""

from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lightning_hpu._core.parallel.ddp import DDP, VARIANTS
from lightning_hpu.config import GaudiConfig

from .._lightning import DDPStrategy, register_ddp_comm_hook
from .card_hooks import CardHooks
from .rank_hooks import HCCLHooks


class HPUDDPStrategy(CardHooks, HCCLHooks, DDPStrategy):
    """PyTorch's DistributedDataParallel on Gaudi. It takes `gaudi_config` and the arguments of `DDPStrategy`."""

    strategy_name = "hpu_ddp"
    variants = VARIANTS
    model: Any

    def __init__(self, *args: Any, gaudi_config: GaudiConfig | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, gaudi_config=gaudi_config, **kwargs)
        self.parallelism = DDP(self.runtime, self._ddp_kwargs)

    @override
    def determine_ddp_device_ids(self) -> None:
        """Give no ids, with which Lightning would open a CUDA stream."""

    @override
    def _setup_model(self, model: nn.Module) -> Any:
        if not model.automatic_optimization and not self._ddp_kwargs.get("static_graph"):
            # With several optimizers, each backward pass reaches only some of the parameters.
            self._ddp_kwargs.setdefault("find_unused_parameters", True)
        return self.parallelism.wrap(model)

    @override
    def _register_ddp_hooks(self) -> None:
        """Register the communication hook, which Lightning does on CUDA only."""
        register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)

    @override
    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        self.model.is_prepared = True  # by Lightning's `pre_backward`
        try:
            return super().backward(*args, **kwargs)
        finally:
            self.model.is_prepared = False
