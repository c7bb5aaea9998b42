"""Named functions over Fabric's private state."""

from typing import Any

from lightning_hpu._core import bridge

from ._lightning import Fabric, FabricModule


def require_launched(fabric: Fabric) -> None:
    fabric._validate_launched()


def unwrap_loader(loader: Any) -> Any:
    return loader._dataloader


def repair_attribute_lookup() -> None:
    """In lazy mode the bridge looks for an attribute of its own within `Module.__getattr__`.

    Fabric's wrapper passes a missing name on to the module that it holds, and fetches that through the same method.
    So unless the class has the attribute, the two call each other without end.
    """
    setattr(FabricModule, bridge.CHECKED_PARAMETERS, set())
