"""All that the adapter imports from Lightning.

The adapter is imported twice: as `lightning_hpu.fabric` for `lightning`, and as `lightning_hpu.lightning_fabric` for
`lightning_fabric`, which is a separate copy. So its own imports are relative, and only this file chooses.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities import exceptions as _exceptions

PACKAGE = str(__package__)

if TYPE_CHECKING or PACKAGE == "lightning_hpu.fabric":
    import lightning.fabric as fabric
else:
    import lightning_fabric as fabric


def _module(path: str) -> Any:
    return importlib.import_module(f"{fabric.__name__}.{path}")


MisconfigurationException = _exceptions.MisconfigurationException  # one class for both copies, as the core raises it

ACCELERATOR_REGISTRY = fabric.accelerators.ACCELERATOR_REGISTRY
STRATEGY_REGISTRY = fabric.strategies.STRATEGY_REGISTRY

Accelerator = fabric.accelerators.Accelerator
CheckpointIO = fabric.plugins.CheckpointIO
ClusterEnvironment = fabric.plugins.ClusterEnvironment
DDPStrategy = fabric.strategies.DDPStrategy
Fabric = fabric.Fabric
HalfPrecision = fabric.plugins.HalfPrecision
LightningEnvironment = fabric.plugins.environments.LightningEnvironment
Precision = fabric.plugins.Precision
SLURMEnvironment = fabric.plugins.environments.SLURMEnvironment
SingleDeviceStrategy = fabric.strategies.SingleDeviceStrategy
Strategy = fabric.strategies.Strategy
TorchCheckpointIO = fabric.plugins.TorchCheckpointIO

default_pg_timeout = _module("plugins.collectives.torch_collective").default_pg_timeout
move_data_to_device = fabric.utilities.move_data_to_device
torch_io = _module("plugins.io.torch_io")

# Lightning's private names

BackwardSyncControl = fabric.strategies.strategy._BackwardSyncControl
Connector = fabric.connector._Connector
FabricDataLoader = fabric.wrappers._FabricDataLoader
FabricModule = fabric.wrappers._FabricModule
MultiProcessingLauncher = fabric.strategies.launchers.multiprocessing._MultiProcessingLauncher
Stateful = fabric.utilities.types._Stateful
SubprocessScriptLauncher = fabric.strategies.launchers.subprocess_script._SubprocessScriptLauncher

init_dist_connection = fabric.utilities.distributed._init_dist_connection
set_num_threads_if_needed = fabric.utilities.distributed._set_num_threads_if_needed
validate_keys = fabric.strategies.strategy._validate_keys_for_strict_loading
