"""The order of a step under FSDP."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import parameters
from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel import folders
from lightning_hpu._core.parallel.base import Backward, Closure
from lightning_hpu._core.parallel.fsdp import _internals, checkpoint, clipping, guard, meta_device, randomness, sharder
from lightning_hpu._core.parallel.ranks import SharingBuffers
from lightning_hpu._core.parallel.wrapper import Wrapper
from lightning_hpu._core.runtime import Runtime

_ROOT = "_fsdp_root"  # where a sharded model keeps its outermost unit, for the next Trainer

ReadFile = Callable[[PathLike, bool | None], dict[str, Any]]


class Sharding(Protocol):
    """Holds a strategy's arguments, lays out the ranks, and gives a model its outermost unit."""

    mesh: DeviceMesh | None
    state_dict_type: str

    def connect(self, nodes: int, cards_per_node: int) -> None: ...

    def shard(self, module: nn.Module, precision: str) -> Any: ...


class FSDP(SharingBuffers):
    """Shards weights, gradients and optimizer state. Between steps, `parameters()` are the shards."""

    name = "FSDP"

    def __init__(self, runtime: Runtime, options: Sharding) -> None:
        super().__init__(runtime)
        self.sharder = options

    @property
    @override
    def traits(self) -> list[str]:
        is_split = self.sharder.mesh is not None and self.sharder.mesh.size() > 1
        return [*super().traits, "sharded weights", "FSDP", *(["FSDP on several cards"] if is_split else [])]

    @override
    def explain(self, error: Exception) -> str | None:
        return guard.explain(error)

    @override
    def connect(self, nodes: int, cards_per_node: int) -> None:
        self.sharder.connect(nodes, cards_per_node)
        super().connect(nodes, cards_per_node)
        _internals.track_random_operators_with(randomness.ShardSeeds())

    @override
    def move_to_card(self, module: nn.Module) -> None:
        """Move only a module without weights. Weights reach the card unit by unit, as they are sharded."""
        if next(module.parameters(), None) is None:
            super().move_to_card(module)

    @override
    def _wrap(self, module: nn.Module) -> Wrapper:
        return ShardedModel(self._root_of(module))

    @staticmethod
    def has_sharded(module: nn.Module) -> bool:
        return _ROOT in vars(module)

    def _root_of(self, module: nn.Module) -> Any:
        """Return the model's outermost unit, and shard the model first if it has none."""
        if not self.has_sharded(module):
            meta_device.tie_weights(module)
            with parameters.replacing(module):
                vars(module)[_ROOT] = self.sharder.shard(module, self.runtime.precision)
        parameters.refuse_steps_on_replaced()
        sharder.move_metrics(module)
        return vars(module)[_ROOT]

    def _check_loss(self, loss: Tensor) -> None:
        if isinstance(loss, DTensor):
            raise MisconfigurationException(
                "Under FSDP, weights are sharded except while their own block runs, so a loss cannot be computed from"
                ' them outside it. Use the optimizer\'s `weight_decay`, or `strategy="hpu_fast_ddp"`.'
            )

    @override
    def _backward(self, loss: Tensor, run: Backward, averages_at_once: bool) -> None:
        self._check_loss(loss)
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                loss = stack.enter_context(wrapper.root.last_backward(loss))
            run(loss)

    @override
    def clip_by_norm(
        self, optimizer: Optimizer, weights: Iterable[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        return clipping.clip_by_norm(optimizer, weights, max_norm, norm_type, self.runtime.compiled_clipping)

    @override
    def step(self, optimizer: Optimizer, closure: Closure | None, run: Callable[[Any], Any]) -> Any:
        self._reshard()  # or weights that were gathered before the step would serve the next pass
        return super().step(optimizer, closure, run)

    @override
    def release(self) -> None:
        self._reshard()
        super().release()

    def _reshard(self) -> None:
        for wrapper in self.wrappers:
            wrapper.root.reshard_all()

    # Checkpoints. `io` is the strategy's checkpoint plugin, and `read_file` opens an ordinary file through it.

    def save(self, saved: dict[str, Any], state: Mapping[str, Any], path: PathLike, io: Any, options: Any) -> None:
        """Save what was taken from `state`, which holds models and optimizers under any names."""
        if self.sharder.state_dict_type == "full":
            folders.save_whole(io, saved, path, options)
        else:
            checkpoint.save_folder(saved, state, path, options)

    def save_run(
        self, saved: dict[str, Any], module: Any, optimizers: Sequence[Optimizer], path: PathLike, io: Any, options: Any
    ) -> None:
        """Save a checkpoint of the Trainer's form, with `state_dict` and `optimizer_states`."""
        if self.sharder.state_dict_type == "sharded":
            self.save(*checkpoint.with_folder_names(saved, module, optimizers), path, io, options)
        else:
            self.save(saved, {}, path, io, options)

    def load(self, path: PathLike, state: Any, read_file: ReadFile, weights_only: bool | None) -> dict[str, Any]:
        """Read what `save` wrote, in a form that the models and optimizers in `state` take."""
        if os.path.isdir(path):
            return checkpoint.load_folder(path, state, weights_only)
        return read_file(path, weights_only)

    def load_run(
        self,
        path: PathLike,
        module: Any,
        optimizers: Sequence[Optimizer],
        read_file: ReadFile,
        weights_only: bool | None,
    ) -> dict[str, Any]:
        """Read what `save_run` wrote, in a form that the module and the optimizers take."""
        if os.path.isdir(path):
            return checkpoint.load_trainer_folder(path, module, optimizers, weights_only)
        return read_file(path, weights_only)


class ShardedModel(Wrapper):
    """Calls the model within its outermost unit."""

    def __init__(self, root: Any, buffer_group: Any = None) -> None:
        super().__init__(root.module, buffer_group=buffer_group)
        self.root: Any
        vars(self)["root"] = root  # not as a second child, so that parameters keep the names that DDP gives them

    @override
    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """List the parts. Fabric's `zero_grad` comes this way, and needs the shards also after an error."""
        self.root.recover()
        return super().named_modules(*args, **kwargs)

    @override
    def set_sync(self, syncs: bool) -> None:
        super().set_sync(syncs)
        self.root.set_requires_gradient_sync(syncs)

    def before_call(self, *inputs: Any) -> None:
        """Look at the inputs of a call or a step that is about to run."""

    @override
    def run(self, *args: Any, **kwargs: Any) -> Any:
        self.before_call(args, kwargs)
        return self.root.run(lambda: self.module(*args, **kwargs), trains=torch.is_grad_enabled())
