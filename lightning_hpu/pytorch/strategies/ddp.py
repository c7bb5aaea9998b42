from typing import Any, ClassVar

from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from .._lightning import DDPStrategy, register_ddp_comm_hook
from .card_hooks import CardHooks
from .rank_hooks import RankHooks


class HPUDDPStrategy(CardHooks, RankHooks, DDPStrategy):
    """PyTorch's DistributedDataParallel on Gaudi. It takes `gaudi_config` and the arguments of `DDPStrategy`."""

    strategy_name = "hpu_ddp"
    variants: ClassVar[dict[str, dict[str, Any]]] = {
        "hpu_ddp_find_unused_parameters_true": {"find_unused_parameters": True},
        "hpu_ddp_find_unused_parameters_false": {"find_unused_parameters": False},
    }

    @override
    def determine_ddp_device_ids(self) -> None:
        """Given ids, Lightning opens a CUDA stream."""

    @override
    def _register_ddp_hooks(self) -> None:
        """Lightning registers them on CUDA only."""
        assert isinstance(self.model, DistributedDataParallel)
        register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)
