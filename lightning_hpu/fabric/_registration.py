"""Makes `"hpu"` and the strategies' names known to Fabric."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lightning_hpu._core import bridge, checkpoints, connector, random_state, stock_internals, stock_strategies
from lightning_hpu._core.patching import replace
from lightning_hpu.diagnostics import monitor_internals

from . import _internals, _loaders, strategies
from ._lightning import (
    ACCELERATOR_REGISTRY,
    PACKAGE,
    STRATEGY_REGISTRY,
    Connector,
    Fabric,
    fabric,
    torch_io,
)
from .accelerator import HPUAccelerator
from .plugins import HPUPrecision
from .plugins.environments import choose_environment
from .strategies import converted
from .strategies.card_hooks import CardHooks

# Lightning's class, the class that its objects become on a card, and where they keep their arguments.
_COUNTERPARTS = [
    (fabric.strategies.SingleDeviceStrategy, strategies.SingleHPUStrategy, stock_internals.SINGLE_DEVICE),
    (fabric.strategies.DDPStrategy, strategies.HPUDDPStrategy, stock_internals.DDP),
    (fabric.strategies.FSDPStrategy, converted.ConvertedFSDPStrategy, stock_internals.FSDP),
    (fabric.strategies.ModelParallelStrategy, converted.ConvertedModelParallelStrategy, stock_internals.MODEL_PARALLEL),
]


def register() -> None:
    HPUAccelerator.register_accelerators(ACCELERATOR_REGISTRY)
    for name in strategies.__all__:
        connector.register(STRATEGY_REGISTRY, getattr(strategies, name))
    for row in _COUNTERPARTS:
        stock_strategies.add(*row)
    adapter = connector.Adapter(
        package=PACKAGE,
        connector=Connector,
        registry=STRATEGY_REGISTRY,
        accelerator=HPUAccelerator,
        hpu_strategy=CardHooks,
        single_strategy=strategies.SingleHPUStrategy,
        precision=HPUPrecision,
        choose_environment=choose_environment,
        precision_flag="_precision_input",
        plugin_flag="_precision_instance",
        shared=(HPUAccelerator,),
    )
    connector.install(adapter)
    _loaders.install()
    replace(torch_io, "pl_load", checkpoints.load_as_in_eager_mode)
    random_state.install(fabric)
    monitor_internals.install(fabric.utilities.throughput, (HPUPrecision,))
    replace(Fabric, "log_dict", _check_counters_and_log)
    bridge.when_loaded(_internals.repair_attribute_lookup)


def _check_counters_and_log(
    stock: Callable[..., None], fabric: Fabric, metrics: Mapping[str, Any], step: int | None = None
) -> None:
    waits = any(isinstance(value, Tensor) and not value.is_cpu for value in metrics.values())
    if waits and isinstance(fabric.strategy, CardHooks):
        fabric.strategy.runtime.counters.check()
    stock(fabric, metrics, step)
