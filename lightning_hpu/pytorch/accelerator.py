"""The accelerator for the Trainer."""

from ._lightning import Accelerator, FabricHPUAccelerator


class HPUAccelerator(FabricHPUAccelerator, Accelerator):
    """Intel Gaudi cards. `devices` is a count, `"auto"`, `-1`, or a list of module ids. It also serves Fabric."""
