"""All that the adapter imports from Lightning, and from the Trainer's adapter.

The adapter is imported twice: as `lightning_hpu.fabric` for `lightning`, and as `lightning_hpu.lightning_fabric` for
`lightning_fabric`, which is a separate copy. So its own imports are relative, and only this file chooses.
"""

from typing import TYPE_CHECKING, Any

PACKAGE = str(__package__)

if TYPE_CHECKING or PACKAGE == "lightning_hpu.fabric":
    import lightning.fabric as fabric

    from lightning_hpu.pytorch import _lightning as shared
    from lightning_hpu.pytorch import accelerator, plugins
    from lightning_hpu.pytorch.plugins import environments, io_plugin
    from lightning_hpu.pytorch.strategies import card_hooks, ddp, launcher, rank_hooks
else:
    import lightning_fabric as fabric

    from lightning_hpu.pytorch_lightning import _lightning as shared
    from lightning_hpu.pytorch_lightning import accelerator, plugins
    from lightning_hpu.pytorch_lightning.plugins import environments, io_plugin
    from lightning_hpu.pytorch_lightning.strategies import card_hooks, ddp, launcher, rank_hooks

ACCELERATOR_REGISTRY = fabric.accelerators.ACCELERATOR_REGISTRY
STRATEGY_REGISTRY = fabric.strategies.STRATEGY_REGISTRY

Accelerator = fabric.accelerators.Accelerator
CheckpointIO = fabric.plugins.CheckpointIO
ClusterEnvironment = fabric.plugins.ClusterEnvironment
DDPStrategy = fabric.strategies.DDPStrategy
Fabric = fabric.Fabric
HalfPrecision = fabric.plugins.HalfPrecision
MisconfigurationException = shared.MisconfigurationException
Precision = fabric.plugins.Precision
SingleDeviceStrategy = fabric.strategies.SingleDeviceStrategy
Strategy = fabric.strategies.Strategy

default_pg_timeout = shared.default_pg_timeout
move_data_to_device = fabric.utilities.move_data_to_device

# Lightning's private names

BackwardSyncControl = fabric.strategies.strategy._BackwardSyncControl
Connector = fabric.connector._Connector
FabricDataLoader = fabric.wrappers._FabricDataLoader
FabricModule = fabric.wrappers._FabricModule
MultiProcessingLauncher = fabric.strategies.launchers.multiprocessing._MultiProcessingLauncher
Stateful = fabric.utilities.types._Stateful

validate_keys = fabric.strategies.strategy._validate_keys_for_strict_loading

# What Fabric shares with the Trainer

HPUAccelerator = accelerator.HPUAccelerator
HPUCheckpointIO = plugins.HPUCheckpointIO
OpenMPIEnvironment = environments.OpenMPIEnvironment
SupervisingLauncher = launcher.SupervisingLauncher
TrainerCardHooks: Any = card_hooks.CardHooks
TrainerDDPStrategy = ddp.HPUDDPStrategy
TrainerRankHooks: Any = rank_hooks.RankHooks

choose_environment = environments.choose_environment
choose_launcher = launcher.choose_launcher
leaving_the_cards_to_children = launcher.leaving_the_cards_to_children
join_process_group = launcher.join_process_group
load_mapped = io_plugin.load_mapped
