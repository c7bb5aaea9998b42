"""The order of a step on a mesh of data and tensor parallelism."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torchmetrics import Metric
from typing_extensions import override

from lightning_hpu._core import parameters
from lightning_hpu._core.parallel.fsdp import copies, randomness, splitting
from lightning_hpu._core.parallel.fsdp.mesh import DATA, TENSOR, MeshSharder, Parallelize
from lightning_hpu._core.parallel.fsdp.parallelism import FSDP, ShardedModel
from lightning_hpu._core.parallel.fsdp.same_batch import SameBatch
from lightning_hpu._core.parallel.refusals import FP8
from lightning_hpu._core.parallel.wrapper import Wrapper
from lightning_hpu._core.runtime import Runtime

_CALLS_PER_WAIT = 1000  # how often the host waits for the card, to share the random state and read the inputs


class TensorParallel(FSDP):
    """Trains a model that the user's code splits, with `parallelize_module`, `fully_shard`, both or neither."""

    name = "tensor parallelism"
    sharder: MeshSharder

    def __init__(self, runtime: Runtime, options: MeshSharder) -> None:
        super().__init__(runtime, options)
        self._same_batch = SameBatch()

    @property
    @override
    def traits(self) -> list[str]:
        size = self.sharder.tensor_size if self.sharder.mesh is None else self.ranks_per_batch
        return [*super().traits, "a mesh", *(["split layers"] if size not in (1, "auto") else [])]

    @property
    def mesh(self) -> DeviceMesh:
        return self.sharder.require_mesh()

    @property
    def data_group(self) -> dist.ProcessGroup:
        """The ranks that hold the same part of each layer as this one, and read other data."""
        return self.mesh.get_group(DATA)

    @property
    def sampler_arguments(self) -> dict[str, Any]:
        return {"num_replicas": self.mesh[DATA].size(), "rank": self.mesh.get_local_rank(DATA)}

    @property
    @override
    def ranks_per_batch(self) -> int:
        return self.mesh[TENSOR].size()

    def seed_workers_by_data_rank(self, loader: Any) -> None:
        """Have a group's loaders augment alike. After `seed_everything(workers=True)` each rank's would differ."""
        if not (int(os.environ.get("PL_SEED_WORKERS", 0)) and hasattr(loader, "worker_init_fn")):
            return
        # Fabric has added its function by now, from either copy of Lightning. The Trainer would add it later.
        given = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
        if given is None or getattr(given, "__name__", "") == pl_worker_init_function.__name__:
            loader.worker_init_fn = partial(pl_worker_init_function, rank=self.mesh.get_local_rank(DATA))

    @override
    def note_batch(self, batch: Any) -> None:
        if self.sharder.mesh is not None and self.ranks_per_batch > 1:
            self._same_batch.note(batch)

    @override
    def shrink_to(self, cards: int) -> None:
        self.sharder.shrink_to(cards)

    def parallelize(self, module: nn.Module, split: Parallelize) -> nn.Module:
        """Have the user's function split the model, unless it has, and keep its ties and hooks."""
        if self.has_sharded(module):
            return module
        with parameters.replacing(module), splitting.keeping_attachments(module):
            result = split(module, self.mesh)
        if not isinstance(result, nn.Module):
            raise TypeError(f"`parallelize_fn` must return the model, but returned {type(result).__name__}.")
        return result

    @override
    def _wrap(self, module: nn.Module) -> Wrapper:
        self.check_switches()  # again, since an "auto" size is known only now
        if self.runtime.precision == "fp8" and FP8 in self.refused:
            raise MisconfigurationException(f"{FP8} does not work under {self.name}: {self.refused[FP8]}.")
        if self.ranks_per_batch > 1:
            randomness.share_state(self.mesh.get_group(TENSOR))
            self.runtime.keep_until_undone(_metrics_over(module, self.data_group))
        return SplitModel(self._root_of(module), self.mesh, self._same_batch)

    @override
    def _check_loss(self, loss: Tensor) -> None:
        """Accept any loss. Under `loss_parallel` it is a `DTensor`."""

    @override
    def _after_any_backward(self) -> None:
        for wrapper in self.wrappers:
            wrapper.is_due = wrapper.is_due or wrapper.was_reached
            if wrapper.syncs and not wrapper.is_accumulating:
                wrapper.average_if_due()
        super()._after_any_backward()

    @override
    def _after_bare_backward(self, wrapper: Any) -> None:
        for other in self.wrappers:
            other.was_reached = other is wrapper
        super()._after_bare_backward(wrapper)

    @override
    def average(self, optimizer: Optimizer) -> None:
        for wrapper in self.wrappers:
            if wrapper.is_due and self._is_stepped(wrapper, optimizer):
                wrapper.average_if_due()
        super().average(optimizer)


class SplitModel(ShardedModel):
    """Calls the model, and makes sure that the ranks of a tensor-parallel group work on the same numbers."""

    def __init__(self, root: Any, mesh: DeviceMesh, same_batch: SameBatch) -> None:
        super().__init__(root, mesh.get_group(DATA))
        self._same_batch = same_batch
        self.is_due = False  # whether a backward pass has reached it since its gradients were averaged
        self.is_accumulating = False
        self._mesh, self._group = mesh, mesh.get_group(TENSOR)
        self._calls: Counter[bool] = Counter()  # with and without gradients
        self._are_gradients_checked = self._group.size() == 1

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Put off the averaging of copies meanwhile. Unlike `no_sync`, this leaves FSDP's gradients sharded."""
        self.is_accumulating = True
        try:
            yield
        finally:
            self.is_accumulating = False

    def average_if_due(self) -> None:
        """Average the gradients that the user's `fully_shard` has not."""
        if self.is_due:
            self.is_due = False
            if not self._are_gradients_checked:
                self._are_gradients_checked = True
                _require_same_gradients(self.module, self._group)
            copies.average_gradients(self.module.parameters(), self._mesh)

    @override
    @torch.compiler.disable
    def before_call(self, *inputs: Any) -> None:
        """Compare the batches. In the first call, and then now and again, also look at what is on the card."""
        if self._group.size() == 1:
            return
        self._calls[trains := torch.is_grad_enabled()] += 1
        if waits := self._calls[trains] % _CALLS_PER_WAIT == 1:
            randomness.share_state(self._group)  # the script may have seeded a rank, or drawn on one alone
        self._same_batch.require(inputs, self._group.size(), reads_card=waits)


def _require_same_gradients(module: nn.Module, group: dist.ProcessGroup) -> None:
    if names := copies.unequal_gradients(dict(module.named_parameters()), group):
        raise MisconfigurationException(
            f"`{names[0]}` is whole on each card of a tensor-parallel group, but the cards computed different gradients"
            f" for it ({len(names)} weights in all). So it works on split values, as a norm of each attention head"
            " does. Add its layer to the plan: for such a norm, `SequenceParallel(sequence_dim=2,"
            " use_local_output=True)`, with the dimension of the heads."
        )


@contextmanager
def _metrics_over(module: nn.Module, group: dist.ProcessGroup) -> Iterator[None]:
    """Meanwhile the model's metrics count each sample once, and not once for each rank that has seen it."""
    metrics = [part for part in module.modules() if isinstance(part, Metric) and part.process_group is None]
    for metric in metrics:
        metric.process_group = group
    try:
        yield
    finally:
        for metric in metrics:
            metric.process_group = None
