"""All that the adapter imports from Lightning, and from Fabric's adapter.

The adapter is imported twice: as `lightning_hpu.pytorch` for `lightning`, and as `lightning_hpu.pytorch_lightning` for
`pytorch_lightning`, which is a separate copy. So its own imports are relative, and only this file chooses.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities import exceptions as _exceptions

PACKAGE = str(__package__)

if TYPE_CHECKING or PACKAGE == "lightning_hpu.pytorch":
    import lightning.fabric as fabric
    import lightning.pytorch as pl

    from lightning_hpu.fabric import accelerator
    from lightning_hpu.fabric.plugins import environments, io_plugin
    from lightning_hpu.fabric.strategies import card, launcher
else:
    import lightning_fabric as fabric
    import pytorch_lightning as pl

    from lightning_hpu.lightning_fabric import accelerator
    from lightning_hpu.lightning_fabric.plugins import environments, io_plugin
    from lightning_hpu.lightning_fabric.strategies import card, launcher


def _module(package: ModuleType, path: str) -> Any:
    return importlib.import_module(f"{package.__name__}.{path}")


MisconfigurationException = _exceptions.MisconfigurationException  # one class for both copies, as the core raises it

Accelerator = pl.accelerators.Accelerator
AcceleratorRegistry = pl.accelerators.AcceleratorRegistry
Callback = pl.Callback
CheckpointIO = pl.plugins.CheckpointIO
ClusterEnvironment = fabric.plugins.environments.ClusterEnvironment
DDPStrategy = pl.strategies.DDPStrategy
DeepSpeedPrecision = pl.plugins.DeepSpeedPrecision
DeepSpeedStrategy = pl.strategies.DeepSpeedStrategy
HalfPrecision = pl.plugins.HalfPrecision
LightningDataModule = pl.LightningDataModule
LightningModule = pl.LightningModule
MixedPrecision = pl.plugins.MixedPrecision
Precision = pl.plugins.Precision
PyTorchProfiler = pl.profilers.PyTorchProfiler
SIGTERMException = pl.utilities.exceptions.SIGTERMException
SingleDeviceStrategy = pl.strategies.SingleDeviceStrategy
StochasticWeightAveraging = pl.callbacks.StochasticWeightAveraging
Strategy = pl.strategies.Strategy
StrategyRegistry = pl.strategies.StrategyRegistry
Trainer = pl.Trainer
WarningCache = pl.utilities.rank_zero.WarningCache
WeightAveraging = getattr(pl.callbacks, "WeightAveraging", type("Absent", (), {}))  # new in Lightning 2.6

default_pg_timeout = _module(fabric, "plugins.collectives.torch_collective").default_pg_timeout
is_overridden = pl.utilities.model_helpers.is_overridden
rank_zero_warn = pl.utilities.rank_zero.rank_zero_warn
reset_seed = fabric.utilities.seed.reset_seed

# Lightning's private names

AcceleratorConnector = _module(pl, "trainer.connectors.accelerator_connector")._AcceleratorConnector
CallbackConnector = _module(pl, "trainer.connectors.callback_connector")._CallbackConnector
DataConnector = _module(pl, "trainer.connectors.data_connector")._DataConnector
DeviceDtypeModuleMixin = fabric.utilities.device_dtype_mixin._DeviceDtypeModuleMixin
ForwardRedirection = pl.strategies.strategy._ForwardRedirection
IndexBatchSamplerWrapper = _module(pl, "overrides.distributed")._IndexBatchSamplerWrapper
MultiProcessingLauncher = pl.strategies.launchers._MultiProcessingLauncher
ResultMetric = _module(pl, "trainer.connectors.logger_connector.result")._ResultMetric
Sync = _module(pl, "trainer.connectors.logger_connector.result")._Sync
SubprocessScriptLauncher = pl.strategies.launchers._SubprocessScriptLauncher

register_ddp_comm_hook = _module(pl, "overrides.distributed")._register_ddp_comm_hook
update_properties = fabric.utilities.device_dtype_mixin._update_properties
validate_deepspeed_folder = fabric.strategies.deepspeed._validate_checkpoint_directory

# What the Trainer's adapter takes from Fabric's

FabricHPUAccelerator = accelerator.HPUAccelerator
HPUCheckpointIO = io_plugin.HPUCheckpointIO
OnCard = card.OnCard
OpenMPIEnvironment = environments.OpenMPIEnvironment
Supervising = launcher.Supervising

choose_environment = environments.choose_environment
choose_launcher = launcher.choose_launcher
join_process_group = launcher.join_process_group
leaving_the_cards_to_children = launcher.leaving_the_cards_to_children
load_mapped = io_plugin.load_mapped
