"""Lays the ranks out for data and tensor parallelism, and takes over a model that the user's code has split."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from lightning_hpu._core.parallel.fsdp import copies, meta_device, splitting, units

DATA, TENSOR = "data_parallel", "tensor_parallel"

Size = int | Literal["auto"]
Parallelize = Callable[[Any, DeviceMesh], nn.Module]


class MeshSharder:
    """Takes the arguments of `HPUModelParallelStrategy`."""

    def __init__(self, data_size: Size, tensor_size: Size, saves_folders: bool) -> None:
        for name, size in ((DATA, data_size), (TENSOR, tensor_size)):
            if size != "auto" and not (type(size) is int and size > 0):
                raise MisconfigurationException(f'`{name}_size` is "auto" or a number of cards, but got {size!r}.')
        self.data_size, self.tensor_size = data_size, tensor_size
        self.state_dict_type = "sharded" if saves_folders else "full"
        self.mesh: DeviceMesh | None = None

    def shrink_to(self, cards: int) -> None:
        """Give up data parallelism first, since splitting the layers changes more of what a script does."""
        if self.tensor_size != "auto":
            self.data_size, self.tensor_size = "auto", math.gcd(self.tensor_size, cards)
        elif self.data_size != "auto":
            self.data_size = math.gcd(self.data_size, cards)

    def connect(self, nodes: int, cards_per_node: int) -> None:
        """Lay out the ranks as a mesh. The process group must exist."""
        if self.mesh is None:
            self.mesh = init_device_mesh("hpu", self._shape(nodes, cards_per_node), mesh_dim_names=(DATA, TENSOR))

    def _shape(self, nodes: int, cards_per_node: int) -> tuple[int, int]:
        """Give an "auto" size the cards that the other leaves. If both are, each node is one tensor-parallel group."""
        cards, data, tensor = nodes * cards_per_node, self.data_size, self.tensor_size
        if tensor == "auto":
            tensor = cards_per_node if data == "auto" else max(cards // data, 1)
        if data == "auto":
            data = max(cards // tensor, 1)
        if data * tensor != cards:
            raise MisconfigurationException(
                f"`{DATA}_size={self.data_size!r}` and `{TENSOR}_size={self.tensor_size!r}` do not fit {cards} cards."
                " Choose sizes whose product is the number of cards."
            )
        return data, tensor

    def require_mesh(self) -> DeviceMesh:
        if self.mesh is None:
            raise RuntimeError("The device mesh exists only once the ranks have started, as in `configure_model`.")
        return self.mesh

    def shard(self, module: nn.Module, precision: str) -> Any:
        """Put a model that is split already on the card, equal wherever it is not split, and return its `Root`."""
        mesh = self.require_mesh()
        self._check(module)
        splitting.tie_as_declared(module)
        if precision == "bf16-true":
            module.to(torch.bfloat16)
        for part in [*units.repeated_blocks(module), module]:  # so that no card ever holds the whole model
            meta_device.fill(part, module)
            units.put_on_card(part)
        copies.make_equal([*module.parameters(), *module.buffers()], mesh)
        for part in module.modules():
            if any(copies.is_split(weight, mesh.get_group(TENSOR)) for weight in part.parameters(recurse=False)):
                part.register_forward_hook(_watch_for_second_derivative)
        return units.adopt(module, mesh[DATA])

    def _check(self, module: nn.Module) -> None:
        mesh = self.require_mesh()
        if any(isinstance(part, FullyShardedDataParallel) for part in module.modules()):
            raise MisconfigurationException("`FullyShardedDataParallel` is not offered. Call `fully_shard` instead.")
        split = [parameter for parameter in module.parameters() if isinstance(parameter, DTensor)]
        if any(parameter.device_mesh.device_type != mesh.device_type for parameter in split):
            raise MisconfigurationException("The model is split over another device. Use the strategy's `device_mesh`.")
        for name, parameter in module.named_parameters() if torch.__version__ < "2.13" else ():
            if isinstance(parameter, DTensor) and _is_split_twice_unevenly(parameter):
                raise MisconfigurationException(
                    f"`{name}` has {len(parameter)} rows, which `parallelize_module` and `fully_shard` together split"
                    f" unevenly over {parameter.device_mesh.size()} cards. Older releases of torch then gather and save"
                    " wrong values. Pad the layer to a multiple of that, split it one way only, or use torch 2.13."
                )
        if not split and any((getattr(model, "tp_size", 1) or 1) > 1 for model in meta_device.transformers_in(module)):
            raise MisconfigurationException(
                "This release of Transformers splits weights into ordinary tensors, which look like whole ones. Load"
                " the model without a `tp_plan`, and split it with PyTorch's `parallelize_module`."
            )
        group = mesh.get_group(TENSOR)
        if dist.get_world_size(group) > 1 and not any(copies.is_split(parameter, group) for parameter in split):
            rank_zero_warn(
                f"No weight of this {type(module).__name__} is split over `device_mesh[{TENSOR!r}]`, so"
                f" {dist.get_world_size(group)} cards do the same work. Split it, or pass `{TENSOR}_size=1`."
            )


def _is_split_twice_unevenly(weight: DTensor) -> bool:
    dims = [getattr(placement, "dim", None) for placement in weight.placements]
    return dims.count(0) > 1 and len(weight) % weight.device_mesh.size() != 0


def _watch_for_second_derivative(_: nn.Module, __: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(_refuse_second_derivative)


def _refuse_second_derivative(_: Tensor) -> None:
    if torch.is_grad_enabled():
        raise MisconfigurationException(
            "PyTorch gives wrong second derivatives of split layers, so `create_graph=True`, as for a gradient penalty,"
            ' does not work under tensor parallelism. Use `strategy="hpu_fsdp"`.'
        )
