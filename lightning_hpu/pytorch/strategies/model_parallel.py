"""Tensor parallelism on Gaudi, alone or with FSDP2."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import override

from lightning_hpu._core.parallel.fsdp.mesh import MeshSharder, Size
from lightning_hpu._core.parallel.fsdp.splitting import keeping_attachments
from lightning_hpu._core.parallel.fsdp.tensor_parallel import TensorParallel
from lightning_hpu.config import GaudiConfig

from .. import _internals
from .._lightning import default_pg_timeout
from .fsdp import HPUFSDPStrategy


class HPUModelParallelStrategy(HPUFSDPStrategy):
    """Trains a model that `configure_model` splits over `self.device_mesh`. Eager mode only.

    Args:
        data_parallel_size: How many groups of cards read different batches. `"auto"` takes the cards that the other
            size leaves.
        tensor_parallel_size: How many cards share each split layer. If both sizes are `"auto"`, those of one node.
        save_distributed_checkpoint: Save a folder that all ranks write, in place of an ordinary file from rank 0.
        start_method: How the ranks start: `"popen"` runs the script again, and the others are `multiprocessing`'s.
    """

    strategy_name = "hpu_model_parallel"
    parallelism: TensorParallel

    def __init__(
        self,
        data_parallel_size: Size = "auto",
        tensor_parallel_size: Size = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        *,
        gaudi_config: GaudiConfig | str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        super().__init__(
            process_group_backend=process_group_backend,
            timeout=timeout,
            gaudi_config=gaudi_config,
            start_method=start_method,
        )
        sharder = MeshSharder(data_parallel_size, tensor_parallel_size, save_distributed_checkpoint)
        self.parallelism = TensorParallel(self.runtime, sharder)
        self._forward_redirection = self._run_step  # type: ignore[assignment]

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ranks, along the dimensions `"data_parallel"` and `"tensor_parallel"`."""
        return self.parallelism.mesh

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return self.parallelism.sampler_arguments

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        assert self.lightning_module is not None
        _internals.set_device_mesh(self.lightning_module, self.device_mesh)

    @override
    def model_sharded_context(self) -> Any:
        """Surround `configure_model`."""
        assert self.lightning_module is not None
        return keeping_attachments(self.lightning_module)

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        self.parallelism.seed_workers_by_data_rank(dataloader)
        return super().process_dataloader(dataloader)

    @override
    def block_backward_sync(self) -> Any:
        return self._wrapper.accumulating()

    def _run_step(self, root: Any, module: nn.Module, step: str, *args: Any, **kwargs: Any) -> Any:
        self._wrapper.before_call(args, kwargs)
        if args and isinstance(args[0], Iterator):  # the step takes `dataloader_iter`, and loads its batches itself
            args = (_Compared(args[0], self._compare), *args[1:])
        return root.run(lambda: getattr(module, step)(*args, **kwargs), trains=step == "training_step")

    def _compare(self, batch: Any) -> None:
        self.parallelism.note_batch(batch)
        self._wrapper.before_call()

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """Reduce over the ranks that read different data, so that a logged sum counts each batch once."""
        if group is None and dist.is_initialized() and self.parallelism.sharder.mesh is not None:
            group = self.parallelism.data_group
        return super().reduce(tensor, group, reduce_op)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = super().reduce(Tensor([decision]), None, "sum")
        return bool(votes == self.world_size if all else votes)


class _Compared(Iterator[Any]):
    """Stands for a step's `dataloader_iter`, and has the ranks compare each batch that it gives."""

    def __init__(self, batches: Iterator[Any], compare: Callable[[Any], None]) -> None:
        self._batches, self._compare = batches, compare

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __next__(self) -> Any:
        self._compare(batch := next(self._batches))
        return batch
