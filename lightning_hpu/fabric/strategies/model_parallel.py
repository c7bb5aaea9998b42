"""Tensor parallelism on Gaudi, alone or with FSDP2."""

from datetime import timedelta
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import override

from lightning_hpu._core.parallel.fsdp.mesh import MeshSharder, Parallelize, Size
from lightning_hpu._core.parallel.fsdp.tensor_parallel import TensorParallel
from lightning_hpu.config import GaudiConfig

from .._lightning import default_pg_timeout
from .fsdp import HPUFSDPStrategy


class HPUModelParallelStrategy(HPUFSDPStrategy):
    """Trains a model that `parallelize_fn(model, device_mesh)` splits over the cards. Eager mode only.

    Without that function, split the model over `fabric.strategy.device_mesh` before `setup`.
    The other arguments are those of the Trainer's `HPUModelParallelStrategy`.
    """

    strategy_name = "hpu_model_parallel"
    parallelism: TensorParallel

    def __init__(
        self,
        parallelize_fn: Parallelize | None = None,
        data_parallel_size: Size = "auto",
        tensor_parallel_size: Size = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        *,
        gaudi_config: GaudiConfig | str | None = None,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout, gaudi_config=gaudi_config)
        self._parallelize_fn = parallelize_fn
        sharder = MeshSharder(data_parallel_size, tensor_parallel_size, save_distributed_checkpoint)
        self.parallelism = TensorParallel(self.runtime, sharder)

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ranks, along the dimensions `"data_parallel"` and `"tensor_parallel"`."""
        return self.parallelism.mesh

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return self.parallelism.sampler_arguments

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        self.parallelism.seed_workers_by_data_rank(dataloader)
        return super().process_dataloader(dataloader)

    @override
    def setup_module(self, module: nn.Module) -> Any:
        if self._parallelize_fn is not None:
            module = self.parallelism.parallelize(module, self._parallelize_fn)
        return super().setup_module(module)
